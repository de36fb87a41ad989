"""Ends a request's work when its client leaves."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.types import Receive

from manymodal.core.errors import InvalidRequest

T = TypeVar("T")


async def client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """For a route that has read its body, and may wait long before it replies."""
    task, departure = asyncio.create_task(work), asyncio.create_task(client_leaves(receive))
    try:
        await asyncio.wait((task, departure), return_when=asyncio.FIRST_COMPLETED)
    finally:
        departure.cancel()
        has_left = task.cancel()
    if has_left:
        raise InvalidRequest("The connection closed before the reply was ready.")
    return task.result()
