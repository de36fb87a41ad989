"""Parses a client's JSON, in memory that is in proportion to its length."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from manymodal.core import limits
from manymodal.core.errors import BodyTooLarge, InvalidRequest

# Work is done a piece at a time, since one call into C would hold the GIL throughout.
_PIECE = 64 << 10
# What each mark costs once it is parsed. An empty object has no table of keys.
_BYTES_OF = {b"{": 190, b"{}": -120, b"[": 80, b",": 16, b'"': 10}
_ALWAYS_ALLOWED_BYTES = 2 << 20

_HIGH, _LOW = rb"[89ab][0-9a-f]{2}", rb"[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(rb"\\u(?i:d(?:%s(?!\\ud%s)|(?<!\\ud%s\\ud)%s))" % (_HIGH, _LOW, _HIGH, _LOW))
_CONTEXT = 24  # more than a pair of escapes


def read_json(raw: bytes) -> Any:
    """Half of a surrogate pair becomes U+FFFD. JavaScript's slice() leaves one when it cuts an emoji."""
    try:
        return from_json(raw)
    except ValueError:
        if b"\\ud" not in raw and b"\\uD" not in raw:
            raise
    return from_json(_without_lone_surrogates(raw))


def _without_lone_surrogates(raw: bytes) -> bytes:
    raw = raw.replace(b"\\\\", b"\\u005c")  # now every backslash begins an escape
    pieces = []
    for start in range(0, len(raw), _PIECE):
        before = min(start, _CONTEXT)
        mended = _LONE_SURROGATE.sub(rb"\\ufffd", raw[start - before : start + _PIECE + _CONTEXT])
        pieces.append(mended[before : before + _PIECE])
    return b"".join(pieces)


def checked_weight(raw: bytes) -> int:
    """About how much memory its parsed form will take. JSON of too many or too small values is refused unparsed."""
    if len(raw) <= _PIECE:
        return len(raw)
    marks: Counter[bytes] = Counter()
    for structure in _outside_strings(raw):
        marks.update({mark: structure.count(mark) for mark in (*_BYTES_OF, b":")})
    for count, limit, what in (
        (marks[b"{"] + marks[b"["], limits.JSON_OBJECTS, "objects and arrays"),
        (marks[b":"], limits.JSON_KEYS, "keys"),
        (marks[b","], limits.JSON_VALUES, "values"),
    ):
        if count > limit:
            raise BodyTooLarge(f"The request body holds {count} {what}; the limit is {limit}.")
    weight = sum(marks[mark] * size for mark, size in _BYTES_OF.items())
    if weight > limits.JSON_GROWTH * len(raw) + _ALWAYS_ALLOWED_BYTES:
        raise InvalidRequest(
            f"The request's JSON is mostly tiny objects and arrays, and would take over {limits.JSON_GROWTH} times "
            "its size to parse. Send fewer of them."
        )
    return weight + len(raw)


def _outside_strings(raw: bytes) -> Iterator[bytes]:
    """The JSON with its strings emptied."""
    start, is_inside = 0, False
    while start < len(raw):
        piece = raw[start : start + _PIECE]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        start += _PIECE + piece.endswith(b"\\")
        parts = piece.split(b'"')
        yield b'""'.join(parts[is_inside::2])
        is_inside ^= len(parts) % 2 == 0
