"""Builds the application and the uvicorn server that runs it."""

import socket
import threading
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI
from sse_starlette.sse import AppStatus

from manymodal.dialects.responses.store import ResponseStore
from manymodal.runtime.catalog import Catalog
from manymodal.server.auth import RequireKey
from manymodal.server.errors import install_error_handlers
from manymodal.server.routes import router

_DRAIN_SECONDS = 10
# Longer than clients keep an idle connection, so that we never close one just as it is reused.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, catalog: Catalog) -> None:
        super().__init__(config)
        self._catalog = catalog

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain get an error, where uvicorn would cut them off."""
        deadline = threading.Timer(_DRAIN_SECONDS, self._catalog.close)
        deadline.start()
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()


def create_server(catalog: Catalog, api_key: str | None = None) -> uvicorn.Server:
    app = FastAPI(title="manymodal", version=version("manymodal"), docs_url=None, redoc_url=None)
    app.state.catalog = catalog
    app.state.responses = ResponseStore(256 << 20)
    app.include_router(router)
    install_error_handlers(app)
    if api_key:
        app.add_middleware(RequireKey, key=api_key)
    AppStatus.disable_automatic_graceful_drain()  # it would cut running streams at the first signal
    config = uvicorn.Config(
        app, log_level="warning", timeout_keep_alive=_KEEP_ALIVE_SECONDS, timeout_graceful_shutdown=_DRAIN_SECONDS + 5
    )
    return _Server(config, catalog)
