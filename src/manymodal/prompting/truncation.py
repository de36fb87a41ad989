"""Drops a conversation's oldest turns until it fits, for a request that allows it."""

import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from manymodal.core.errors import ContextLengthExceeded, InvalidRequest
from manymodal.core.prompt import Prompt
from manymodal.core.request import Chat, Message

_MOST_RESERVED = 0.25  # of the context, since agents ask for huge replies every turn


def build_truncated(chat: Chat, build: Callable[[Chat], Prompt], context_length: int, max_tokens: int | None) -> Prompt:
    """A turn is a user message and all that follows it. System messages and the last turn always stay."""
    room = context_length - min(max_tokens or context_length, int(context_length * _MOST_RESERVED))
    starts = [0, *[index for index, message in enumerate(chat.messages) if message.role == "user"][1:]]
    places = {part.where for part in chat.media}
    unusable: set[str] = set()

    @cache
    def from_message(start: int, without: frozenset[str]) -> Prompt:
        kept = tuple(_less(m, without) for index, m in enumerate(chat.messages) if index >= start or m.role == "system")
        prompt = build(replace(chat, messages=kept))
        return replace(prompt, dropped_turns=prompt.dropped_turns + len(chat.messages) - len(kept))

    def fits(start: int) -> bool:
        """Media that cannot be had take no room. They are refused only if their turn is kept."""
        while True:
            try:
                return len(from_message(start, frozenset(unusable)).token_ids) <= room
            except ContextLengthExceeded:
                return False
            except InvalidRequest as error:
                if error.param is None or error.param not in places - unusable:
                    raise
                unusable.add(error.param)

    first_fit = 0 if fits(0) else bisect.bisect_left(starts, True, lo=1, key=fits)
    return from_message(starts[min(first_fit, len(starts) - 1)], frozenset())


def _less(message: Message, places: frozenset[str]) -> Message:
    if not places:
        return message
    return replace(message, parts=tuple(p for p in message.parts if isinstance(p, str) or p.where not in places))
