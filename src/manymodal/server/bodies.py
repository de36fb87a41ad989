"""Reads request bodies. FastAPI's own parsing would insist on a content type and have no size limit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from fastapi import Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manymodal.core import limits
from manymodal.core.errors import BodyTooLarge, ClientTooSlow, InvalidRequest, QueueFull
from manymodal.dialects.body import Body
from manymodal.loading.hardware import free_memory
from manymodal.server.records import record_of

BODY_SECONDS = 120
_SMALL_BODY = 64 << 10
_SMALL_WEIGHT = 4 * _SMALL_BODY  # parsed. Tiny messages take eighty times their length
_FEW_BRACKETS = 1024
_BYTES_A_BRACKET = 190
_SHARE_OF_MEMORY = 8
_RESERVE = "manymodal.reserve"
# Parsing holds the GIL, so more threads would only multiply its memory and keep the event loop waiting.
_PARSING = ThreadPoolExecutor(1, "body parsing")

B = TypeVar("B", bound=Body)
T = TypeVar("T")


class LimitBodies:
    """Bounds each body, and all those of the requests in flight together."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held = 0
        self._lock = threading.Lock()
        self._affordable = free_memory(torch.device("cpu")) // _SHARE_OF_MEMORY

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = own = 0
        is_open = True

        def reserve(more: int) -> None:
            nonlocal own
            with self._lock:
                own += more * is_open  # a parse can outlive its request
                self._held += more * is_open
                allowed = min(limits.ALL_BODIES_BYTES, self._affordable)
                is_large = size > _SMALL_BODY or own > _SMALL_WEIGHT
                # However short memory is, one large body at a time gets in.
                if self._held > allowed and self._held - own > allowed // 4 and is_large:
                    raise QueueFull("The server holds too many large requests. Try again shortly.")

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            if piece := len(message.get("body", b"")):
                _check_size(size := size + piece)
                reserve(piece)
            return message

        scope[_RESERVE] = reserve
        try:
            await self._app(scope, counted, send)
        finally:
            with self._lock:
                is_open = False
                self._held -= own


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise BodyTooLarge(f"The request body is larger than {limits.BODY_BYTES >> 20} MiB.")


async def read_bytes(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            raw = b"".join([piece async for piece in request.stream()])
    except ClientDisconnect:
        raise InvalidRequest("The connection closed before the whole body had come.") from None
    except TimeoutError:
        raise ClientTooSlow(f"The request body did not arrive within {BODY_SECONDS} s.") from None
    request.state.is_large = len(raw) > _SMALL_BODY
    return raw


async def read_body(request: Request, kind: type[B]) -> B:
    raw = await read_bytes(request)
    record_of(request.scope).body = raw[:_SMALL_BODY]
    if not request.state.is_large and (brackets := raw.count(b"{") + raw.count(b"[")) > _FEW_BRACKETS:
        request.state.is_large = True
        request.scope[_RESERVE](brackets * _BYTES_A_BRACKET)  # the parser weighs only long bodies
    if not request.state.is_large:
        return kind.parse(raw, request.scope[_RESERVE])
    return await asyncio.get_running_loop().run_in_executor(_PARSING, kind.parse, raw, request.scope[_RESERVE])


async def in_proportion(request: Request, work: Callable[[], T]) -> T:
    """Do work that grows with the body: at once if that is small, and otherwise off the event loop."""
    return await asyncio.to_thread(work) if request.state.is_large else work()


def documented(kind: type[BaseModel], media_type: str = "application/json") -> dict[str, Any]:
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

    return {"requestBody": {"required": True, "content": {media_type: {"schema": inline(schema)}}}}
