"""Builds the application."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from manymodal.dialects.responses.store import ResponseStore
from manymodal.server.api import changes, embeddings, models, operator, rerank, speech, text, tokenizer
from manymodal.server.auth import RequireKeys
from manymodal.server.bodies import LimitBodies
from manymodal.server.connections import RefuseOverTheCap
from manymodal.server.errors import install_error_handlers
from manymodal.server.http_server import HttpServer
from manymodal.server.metrics import Metrics
from manymodal.server.notice_headers import NOTICE_HEADERS
from manymodal.server.playground import rendering
from manymodal.server.playground import routes as playground
from manymodal.server.records import KeepRecords
from manymodal.server.reloading import Reloading
from manymodal.serving.catalog import Catalog
from manymodal.serving.editor import Editor

_EXPOSED_HEADERS = ["x-request-id", "retry-after", *NOTICE_HEADERS]


def create_app(catalog: Catalog, reloading: Reloading | None = None) -> ASGIApp:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        chores = [catalog.maintain(), *([reloading.obey(app.state.editor.reload)] if reloading else [])]
        tasks = [asyncio.create_task(chore) for chore in chores]
        yield
        for task in tasks:
            task.cancel()
        await app.state.responses.close()

    settings = catalog.settings
    api = FastAPI(title="manymodal", version=version("manymodal"), docs_url=None, redoc_url=None, lifespan=lifespan)
    api.state.catalog = catalog
    api.state.editor = Editor(catalog, reloading.read_config if reloading else None)
    api.state.metrics = Metrics(catalog)
    api.state.responses = ResponseStore(settings.response_store_bytes, settings.response_store_file)
    for routes in (text, speech, embeddings, rerank, models, tokenizer, operator, changes, playground, rendering):
        api.include_router(routes.router)
    install_error_handlers(api)

    app: ASGIApp = RequireKeys(RefuseOverTheCap(LimitBodies(api)), settings)
    if origins := [origin.rstrip("/") for origin in settings.allowed_origins]:
        app = CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=_EXPOSED_HEADERS)
    return KeepRecords(app, api.state.metrics.observe, with_bodies=settings.enable_log_requests)


def create_server(catalog: Catalog, reloading: Reloading | None = None) -> HttpServer:
    return HttpServer(create_app(catalog, reloading), catalog)
