"""Finished responses and their conversations, kept as the API's own JSON. The least recently used go first."""

import asyncio
import json
import logging
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest, NotFound, PreviousResponseNotFound, QueueFull
from manymodal.dialects.reply import Json
from manymodal.dialects.responses.items import Item
from manymodal.dialects.responses.store_file import digest_of
from manymodal.dialects.responses.store_tables import StoreTables

log = logging.getLogger(__name__)

T = TypeVar("T")

_SETTINGS = ("instructions", "tools", "tool_choice", "text", "metadata")
_WORTH_SHARING = 256  # bytes
_WAITING_CALLS = 4096  # their clients may have left, so the cap on connections does not bound them
_BRACKETS = 500_000  # in a conversation, since parsing a small object takes a hundred times its bytes

_encode = json.JSONEncoder(separators=(",", ":")).encode


def _written(item: Item) -> bytes:
    """As a client could send it."""
    return item.model_dump_json(exclude_unset=True, by_alias=True).encode()


def _missing(response_id: str) -> str:
    reason = "It never existed, was not stored, was deleted, or made way for newer ones"
    return f"There is no response '{response_id[:100]}'. {reason}."


def _check_length(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InvalidRequest(f"That conversation has over {limit} {things}. Start a new one.", "previous_response_id")


class ResponseStore:
    def __init__(self, capacity: int, path: Path | None = None) -> None:
        self._tables = StoreTables(capacity, path)
        self._thread = ThreadPoolExecutor(1, "response store")
        self._waiting = 0
        # So that many small requests which continue one large conversation do not each hold a copy.
        self._in_use: WeakValueDictionary[bytes, Item] = WeakValueDictionary()

    async def put(self, response: Json, conversation: Sequence[Item]) -> bool:
        """`conversation` is all that came before its output. False if it could not be kept."""

        def write() -> bool:
            fields = {name: _encode(response[name]).encode() for name in _SETTINGS if name in response}
            settings = {name: value for name, value in fields.items() if len(value) >= _WORTH_SHARING}
            rest = _encode({name: value for name, value in response.items() if name not in settings}).encode()
            items = [*conversation, *map(Item.model_validate, response["output"])]
            return self._tables.add(response["id"], rest, settings, list(map(_written, items)))

        try:
            return await self._run(write)
        except sqlite3.Error as error:  # a full disk should not cost the client its answer
            log.error("The response %s could not be stored: %s.", response["id"], error)
            return False

    async def get(self, response_id: str) -> bytes:
        if (response := await self._read(lambda: self._tables.response(response_id))) is None:
            raise NotFound(_missing(response_id), "response_id")
        return response

    async def delete(self, response_id: str) -> None:
        if not await self._queued(lambda: self._tables.delete(response_id)):
            raise NotFound(_missing(response_id), "response_id")

    async def conversation(self, response_id: str) -> list[Item]:
        """With that response's output last. It is held to the limits on a request that sends it whole."""
        return await self._read(lambda: self._conversation(response_id))

    async def resolved(self, items: Sequence[Item]) -> list[Item]:
        """With each reference replaced by the output item that it names."""
        return await self._read(lambda: self._resolved(items))

    async def close(self) -> None:
        await self._run(self._tables.close)
        self._thread.shutdown()

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def _queued(self, work: Callable[[], T]) -> T:
        if self._waiting >= _WAITING_CALLS:
            raise QueueFull("Too many requests are waiting for the response store. Try again shortly.")
        self._waiting += 1
        try:
            return await self._run(work)
        finally:
            self._waiting -= 1

    async def _read(self, work: Callable[[], T]) -> T:
        return await self._queued(self._tables.reading()(work))

    def _item(self, content: bytes) -> Item:
        if (item := self._in_use.get(digest := digest_of(content))) is None:
            item = self._in_use[digest] = Item.model_validate_json(content)
        return item

    def _conversation(self, response_id: str) -> list[Item]:
        if (digests := self._tables.conversation(response_id, limits.MESSAGES + 1)) is None:
            raise PreviousResponseNotFound(_missing(response_id), "previous_response_id")
        _check_length(len(digests), limits.MESSAGES, "items")
        items, brackets, parts = [], 0, 0
        for content in map(self._tables.piece, digests):
            _check_length(
                brackets := brackets + content.count(b"{") + content.count(b"["), _BRACKETS, "opening brackets"
            )
            items.append(item := self._item(content))
            parts += sum(len(value) for _, value in item if isinstance(value, list))
            _check_length(parts, limits.PARTS, "parts")
        return items

    def _resolved(self, items: Sequence[Item]) -> list[Item]:
        @cache
        def output_of(response_id: str) -> dict[str, bytes]:
            response = self._tables.response(response_id, with_settings=False)
            output = json.loads(response)["output"] if response else ()
            return {item["id"]: _written(Item.model_validate(item)) for item in output}

        resolved, size = list(items), 0
        for index, item in enumerate(items):
            if not item.is_reference:
                continue
            name, where = item.id or "", f"input[{index}]"
            # An output item's id holds that of its response.
            if not (content := output_of("resp_" + name.partition("_")[2].partition("_")[0]).get(name)):
                raise InvalidRequest(f"{where} refers to an item that is not stored.", where)
            if (size := size + len(content)) > limits.BODY_BYTES:
                raise InvalidRequest(f"The items referred to are over {limits.BODY_BYTES >> 20} MiB in all.", where)
            resolved[index] = self._item(content)
        return resolved
