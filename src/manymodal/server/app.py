"""Builds the application and the uvicorn server that runs it."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI
from sse_starlette.sse import AppStatus
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from manymodal.dialects.responses.store import ResponseStore
from manymodal.server.api import embeddings, models, operator, speech, text, tokenizer
from manymodal.server.auth import RequireKeys
from manymodal.server.bodies import LimitBodies
from manymodal.server.errors import install_error_handlers
from manymodal.server.generation import SEND_SECONDS
from manymodal.server.metrics import Metrics
from manymodal.server.notice_headers import NOTICE_HEADERS
from manymodal.server.playground import routes as playground
from manymodal.server.records import KeepRecords
from manymodal.serving.catalog import Catalog

# Longer than clients keep an idle connection, so that we never close one just as it is reused.
_KEEP_ALIVE_SECONDS = 75
_SECONDS_TO_SEND_ERRORS = 3
_EXPOSED_HEADERS = ["x-request-id", "retry-after", *NOTICE_HEADERS]


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, catalog: Catalog) -> None:
        super().__init__(config)
        self._catalog = catalog

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or ():
            # Connections inherit these. They end one whose client has vanished, or leaves a whole reply unread.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            with contextlib.suppress(AttributeError, OSError):  # Linux only
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2000 * SEND_SECONDS)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain get an error, where uvicorn would cut them off."""
        deadline = asyncio.get_running_loop().call_later(self._catalog.settings.drain_timeout, self._catalog.close)
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()
            self._catalog.close()


def create_app(catalog: Catalog) -> ASGIApp:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        maintenance = asyncio.create_task(catalog.maintain())
        yield
        maintenance.cancel()

    settings = catalog.settings
    api = FastAPI(title="manymodal", version=version("manymodal"), docs_url=None, redoc_url=None, lifespan=lifespan)
    api.state.catalog = catalog
    api.state.metrics = Metrics(catalog)
    api.state.responses = ResponseStore(settings.response_store_bytes)
    for routes in (text, speech, embeddings, models, tokenizer, operator, playground):
        api.include_router(routes.router)
    install_error_handlers(api)

    app: ASGIApp = RequireKeys(LimitBodies(api), settings)
    if origins := [origin.rstrip("/") for origin in settings.allowed_origins]:
        app = CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=_EXPOSED_HEADERS)
    return KeepRecords(app, api.state.metrics.observe, with_bodies=settings.enable_log_requests)


def create_server(catalog: Catalog) -> uvicorn.Server:
    AppStatus.disable_automatic_graceful_drain()  # it would cut running streams at the first signal
    config = uvicorn.Config(
        create_app(catalog),
        interface="asgi3",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(catalog.settings.drain_timeout) + _SECONDS_TO_SEND_ERRORS,
    )
    return _Server(config, catalog)
