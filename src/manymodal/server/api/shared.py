"""The steps that routes have in common."""

from collections.abc import Sequence
from typing import Any

from fastapi import Request
from fastapi.responses import Response

from manymodal.dialects.reply import ReplyTo
from manymodal.runtime.catalog import Catalog
from manymodal.runtime.served import AnyRequest
from manymodal.runtime.slot import Slot
from manymodal.server.generation import GenerationResponse
from manymodal.server.records import record_of


def catalog_of(request: Request) -> Catalog:
    return request.app.state.catalog


def find_slot(request: Request, name: str | None) -> Slot:
    slot = catalog_of(request).find(name)
    record_of(request.scope).model = slot.name
    return slot


def generation(
    request: Request, slot: Slot, requests: Sequence[AnyRequest], reply: ReplyTo[Any], *, stream: bool
) -> Response:
    return GenerationResponse(catalog_of(request), slot, requests, reply, stream=stream)
