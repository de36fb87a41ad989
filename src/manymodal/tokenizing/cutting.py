"""Cuts token ids to the length that a client asks for."""

from collections.abc import Sequence

from manymodal.core.errors import InvalidRequest


def cut(ids: Sequence[int], tokens: int, side: str, head: int = 0, tail: int = 0) -> Sequence[int]:
    """At most so many. The first `head` and the last `tail` are special tokens, which stay and count."""
    if len(ids) <= tokens:
        return ids
    if tokens <= head + tail:
        reason = f"truncate_prompt_tokens must be more than the {head + tail} tokens that the model adds to a text."
        raise InvalidRequest(reason, "truncate_prompt_tokens")
    first = head if side == "left" else tokens - tail
    return [*ids[:first], *ids[len(ids) - (tokens - first) :]]
