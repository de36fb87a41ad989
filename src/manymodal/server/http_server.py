"""The uvicorn server that runs the application, and how it stops."""

import asyncio
import contextlib
import logging
import signal
import socket
from functools import partial
from types import FrameType

import uvicorn
from sse_starlette.sse import AppStatus
from starlette.types import ASGIApp

from manymodal.server import connections
from manymodal.server.generation import SEND_SECONDS
from manymodal.server.logs import flush_log
from manymodal.server.stall_watch import StallWatch
from manymodal.serving.catalog import Catalog

log = logging.getLogger(__name__)

_SECONDS_TO_SEND_ERRORS = 3
_TICKS_A_SECOND = 10
_ACCEPTS_A_TURN = 16
_SPARE_FILES_AN_ACCEPT = 16  # those taken past the cap keep their files for a few turns


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, catalog: Catalog) -> None:
        AppStatus.disable_automatic_graceful_drain()  # it would cut running streams at the first signal
        settings = catalog.settings
        cap = connections.connection_cap(settings, files := connections.raise_file_limit())
        if cap < connections.CONNECTIONS:
            log.warning("Only %d files may be open (ulimit -Hn), so connections are capped at %d.", files, cap)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=partial(connections.Connection, connections.Connections(cap)),  # type: ignore[arg-type]
            ws="none",
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=int(settings.drain_timeout) + _SECONDS_TO_SEND_ERRORS,
        )
        super().__init__(config)
        self._catalog = catalog
        self._accepts = min(_ACCEPTS_A_TURN, (files - cap) // _SPARE_FILES_AN_ACCEPT)
        self._watch = StallWatch(catalog) if settings.exit_on_stall else None
        self._signal: str | None = None

    @property
    def has_stalled(self) -> bool:
        return self._watch is not None and self._watch.has_fired

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signal = signal.Signals(sig).name  # logging here could wait for a lock that this thread holds
        super().handle_exit(sig, frame)

    def drain(self, sig: int, frame: FrameType | None) -> None:
        """A handler for a signal that uvicorn does not take, and so will not raise again."""
        self._signal, self.should_exit = signal.Signals(sig).name, True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or ():
            # Connections inherit these. They end one whose client has vanished, or leaves a whole reply unread.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            with contextlib.suppress(AttributeError, OSError):  # Linux only
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2000 * SEND_SECONDS)
        # uvloop takes one connection from each listener in a turn of the loop. When turns are slow, a probe that
        # came behind a crowd would wait for a thousand of them.
        copies = [listener.dup() for listener in sockets or () for _ in range(self._accepts - 1)]
        await super().startup(sockets and [*sockets, *copies])

    async def on_tick(self, counter: int) -> bool:
        if self._watch and counter % _TICKS_A_SECOND == 0 and self._watch.check():
            self.should_exit = True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain get an error, where uvicorn would cut them off."""
        seconds = self._catalog.settings.drain_timeout
        if self._watch:
            self._watch.stop()
        if self._signal:
            log.info("Shutting down at %s. Running requests have %g s to finish.", self._signal, seconds)
        deadline = asyncio.get_running_loop().call_later(seconds, self._catalog.close)
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()
            self._catalog.close()
            flush_log()
