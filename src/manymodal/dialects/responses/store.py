"""Finished responses, kept in memory. The least recently used go first."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache

from manymodal.core.errors import NotFound
from manymodal.dialects.reply import Json
from manymodal.dialects.responses.items import Item

_BYTES_AN_ITEM = 4096  # the objects around its text


class Stored(NamedTuple):
    response: Json
    conversation: tuple[Item, ...]  # all of it, so that no response needs an earlier one to be kept
    size: int


def weight(items: Sequence[Item]) -> int:
    return sum(len(item.model_dump_json(exclude_defaults=True)) + _BYTES_AN_ITEM for item in items)


class ResponseStore:
    def __init__(self, capacity: int) -> None:
        self._responses: LRUCache[str, Stored] = LRUCache(capacity, getsizeof=lambda stored: stored.size)

    def put(self, response: Json, conversation: Sequence[Item], size: int) -> bool:
        """False if it is larger than the whole store. `size` is the conversation's `weight`."""
        size += len(json.dumps(response))
        if fits := size <= self._responses.maxsize:
            self._responses[response["id"]] = Stored(response, tuple(conversation), size)
        return fits

    def get(self, response_id: str) -> Stored:
        if response_id not in self._responses:
            reason = "It never existed, was not stored, was deleted, or made way for newer ones"
            raise NotFound(f"There is no response '{response_id[:100]}'. {reason}.", "response_id")
        return self._responses[response_id]

    def delete(self, response_id: str) -> None:
        self.get(response_id)
        del self._responses[response_id]

    def item(self, item_id: str) -> Item | None:
        """An output item's id holds that of its response."""
        stored = self._responses.get("resp_" + item_id.partition("_")[2].partition("_")[0])
        return next((item for item in reversed(stored.conversation) if item.id == item_id), None) if stored else None
