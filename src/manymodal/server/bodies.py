"""Reads request bodies. FastAPI's own parsing would insist on a content type and have no size limit."""

import asyncio
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from manymodal.core import limits
from manymodal.core.errors import BodyTooLarge, InvalidRequest
from manymodal.dialects.body import Body

_PARSED_ON_THE_LOOP = 64 << 10

B = TypeVar("B", bound=Body)


async def read_body(request: Request, kind: type[B]) -> B:
    raw = bytearray()
    try:
        async for piece in request.stream():
            raw += piece
            if len(raw) > limits.BODY_BYTES:
                raise BodyTooLarge(f"The request body is larger than {limits.BODY_BYTES >> 20} MiB.")
    except ClientDisconnect:
        raise InvalidRequest("The connection closed before the whole body had come.") from None
    if len(raw) <= _PARSED_ON_THE_LOOP:
        return kind.parse(bytes(raw))
    return await asyncio.to_thread(kind.parse, bytes(raw))


def documented(kind: type[Body]) -> dict[str, Any]:
    """A route's `openapi_extra`, with the schema's references written out."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in node.items()}

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inline(schema)}}}}
