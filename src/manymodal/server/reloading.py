"""Reloads the config file when a signal asks for it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from manymodal.config.settings import Settings
from manymodal.core.errors import ApiError, LoadError

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.1


@dataclass
class Reloading:
    read_config: Callable[[], Settings]
    is_wanted: bool = False

    def ask(self) -> None:
        """Safe in a signal handler, and before the server has started. Signals that come together make one reload."""
        self.is_wanted = True

    async def obey(self, reload: Callable[[], Awaitable[object]]) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if self.is_wanted:
                self.is_wanted = False
                try:
                    await reload()
                except (LoadError, ApiError) as error:
                    log.error("The config file was not reloaded, and nothing has changed. %s", error)
                except Exception:
                    log.exception("The config file was not reloaded.")
                else:
                    log.info("Reloaded the config file.")
