"""One copy of one model. Ray places it, scales it and restarts it."""

import asyncio
import gc
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.errors import ApiError, LoadError
from manymodal.core.tasks import TaskRequest
from manymodal.loading.gpu_check import check_gpu
from manymodal.loading.source import ModelSource
from manymodal.server.logs import log_beside_others
from manymodal.serving.catalog import Catalog
from manymodal.serving.progress import Progress


class Replica:
    async def __init__(self, entry: ModelEntry, settings: Settings) -> None:  # type: ignore[misc]
        gc.freeze()
        log_beside_others(settings.log_format)
        check_gpu([entry], settings)
        self._catalog = Catalog([ModelSource(entry.model_copy(update={"pinned": True}), settings)], settings)
        self._hosted = self._catalog.default
        if not await self._catalog.preload():
            raise LoadError(next(hosted.last_error for hosted in self._catalog.served if hosted.last_error))
        self._maintenance = asyncio.create_task(self._catalog.maintain())

    async def check_health(self) -> None:
        """A dead worker is replaced here, but only a new process ends a stall."""
        if not self._hosted.recovering and (fault := self._hosted.fault()):
            raise RuntimeError(fault)

    async def wake(self) -> None:
        """A call that makes Ray scale up from none."""

    async def run(
        self, name: str, requests: Sequence[TaskRequest], *, prefix: str
    ) -> AsyncGenerator[list[Progress | ApiError], None]:
        """All that is ready goes in one message, since messages are dear. `prefix` is for routing."""
        ready: asyncio.Queue[Progress | ApiError | None] = asyncio.Queue()
        work = asyncio.create_task(self._produce(name, requests, ready))
        try:
            while True:
                items = [await ready.get(), *(ready.get_nowait() for _ in range(ready.qsize()))]
                yield [item for item in items if item is not None]
                if items[-1] is None:
                    await work  # an error that is not ours comes out here
                    return
        finally:
            work.cancel()

    async def _produce(
        self, name: str, requests: Sequence[TaskRequest], ready: asyncio.Queue[Progress | ApiError | None]
    ) -> None:
        try:
            async with aclosing(self._catalog.run(self._catalog.find(name), requests)) as progress:
                async for step in progress:
                    ready.put_nowait(step)
        except ApiError as error:
            ready.put_nowait(error)
        except LoadError as error:
            ready.put_nowait(error.for_client())
        finally:
            ready.put_nowait(None)
