"""Drops a conversation's oldest turns until it fits, for a request that allows it."""

import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from manymodal.core.errors import ContextLengthExceeded
from manymodal.core.prompt import Prompt
from manymodal.core.request import Chat

_MOST_RESERVED = 0.25  # of the context, since agents ask for huge replies every turn


def build_truncated(chat: Chat, build: Callable[[Chat], Prompt], context_length: int, max_tokens: int | None) -> Prompt:
    """A turn is a user message and all that follows it. System messages and the last turn always stay."""
    room = context_length - min(max_tokens or context_length, int(context_length * _MOST_RESERVED))
    starts = [0, *[index for index, message in enumerate(chat.messages) if message.role == "user"][1:]]

    @cache
    def from_message(start: int) -> Prompt:
        kept = tuple(m for index, m in enumerate(chat.messages) if index >= start or m.role == "system")
        prompt = build(replace(chat, messages=kept))
        return replace(prompt, dropped_turns=prompt.dropped_turns + len(chat.messages) - len(kept))

    def fits(start: int) -> bool:
        try:
            return len(from_message(start).token_ids) <= room
        except ContextLengthExceeded:
            return False

    first_fit = 0 if fits(0) else bisect.bisect_left(starts, True, lo=1, key=fits)
    return from_message(starts[min(first_fit, len(starts) - 1)])
