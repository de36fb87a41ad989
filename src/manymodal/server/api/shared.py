"""The steps that routes have in common."""

from collections.abc import Sequence
from typing import Any

from fastapi import Request
from fastapi.responses import Response

from manymodal.core.tasks import TaskRequest
from manymodal.dialects.reply import ReplyTo
from manymodal.server.generation import GenerationResponse
from manymodal.server.records import record_of
from manymodal.serving.catalog import Catalog
from manymodal.serving.hosted import Hosted


def catalog_of(request: Request) -> Catalog:
    return request.app.state.catalog


def find_model(request: Request, name: str | None) -> Hosted:
    hosted = catalog_of(request).find(name)
    record_of(request.scope).model = hosted.name
    return hosted


def generation(
    request: Request, hosted: Hosted, requests: Sequence[TaskRequest], reply: ReplyTo[Any], *, stream: bool
) -> Response:
    return GenerationResponse(catalog_of(request), hosted, requests, reply, stream=stream)
