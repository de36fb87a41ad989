"""What the readers of every format share."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Literal, NamedTuple

from manymodal.media.time_limit import OVERDUE, is_overdue
from manymodal.media.unusable import Unusable

Order = Literal["little", "big"]

_SLACK_BYTES = 128  # writers disagree about whether a size counts headers, padding and tags
_PLACEHOLDER = 1_000_000_000  # a writer that cannot go back to its header leaves 0 there, or a huge size
_ID3V2 = re.compile(rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}", re.DOTALL)
_ID3V1_BYTES = 128
_APE_HEADER_BYTES = 32
_TRAILER = re.compile(rb"LIST|id3 |ID3|TAG|APETAGEX")
_TRAILER_BYTES = 1 << 20
_MOST_TRAILERS_TRIED = 16
_ZEROS = re.compile(rb"\0*")


class Framed(NamedTuple):
    file: bytes  # with true sizes in its header
    end: int  # in the bytes that it was found in


class CutShort(Unusable):
    def __init__(self) -> None:
        super().__init__("the file is cut short: it ends before the last of the bytes that it promises")


class Damaged(Unusable):
    def __init__(self) -> None:
        super().__init__("the file is damaged: a part of it is missing or cannot be read")


def steps() -> Iterator[None]:
    """For a loop over a file's parts, of which there can be millions."""
    while not is_overdue():
        yield
    raise Unusable(OVERDUE)


def number(data: bytes, at: int, width: int, order: Order = "big") -> int:
    return int.from_bytes(data[at : at + width], order)


def is_stated(size: int) -> bool:
    return 0 < size < _PLACEHOLDER


def check_promise(data: bytes, start: int, size: int) -> None:
    """For a header's claim about how many bytes there are from `start` on."""
    if is_stated(size) and start + size > len(data) + _SLACK_BYTES:
        raise CutShort


def find(data: bytes, mark: bytes, start: int) -> int:
    """The end of the data, if it is not there."""
    return found if (found := data.find(mark, start)) >= 0 else len(data)


def mended(data: bytes, start: int, end: int, fields: dict[int, bytes]) -> bytes:
    """A part of the data with some fields written over, by their places. It is copied at most once."""
    view, pieces, at = memoryview(data), list[bytes | memoryview](), start
    for place, value in sorted(fields.items()):
        if not data.startswith(value, place):
            pieces += view[at:place], value
            at = place + len(value)
    return b"".join([*pieces, view[at:end]]) if pieces else data[start:end]


def tag_end(data: bytes, at: int) -> int | None:
    """Where the ID3 or APE tag that starts here ends."""
    if _ID3V2.match(data, at):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(data[at + 6 : at + 10])))
        return at + 10 + size + 10 * bool(data[at + 5] & 0x10)
    if data.startswith(b"APETAGEX", at):
        is_header = number(data, at + 20, 4, "little") & 1 << 29
        return at + _APE_HEADER_BYTES + (number(data, at + 12, 4, "little") if is_header else 0)
    return at + _ID3V1_BYTES if data.startswith(b"TAG", at) else None


def after_tags(data: bytes, at: int) -> int:
    for _ in steps():
        if (end := tag_end(data, at)) is None:
            break
        at = end
    return at


def before_trailer(data: bytes, start: int, end: int, skip: Callable[[bytes, int], int] = after_tags) -> int:
    """Where content of unknown size ends. A trailer is known by leading `skip` exactly to the end."""
    marks = islice(_TRAILER.finditer(data, max(start, end - _TRAILER_BYTES), end), _MOST_TRAILERS_TRIED)
    return next((mark.start() for mark in marks if skip(data, mark.start()) == end), end)


def after_zeros(data: bytes, at: int) -> int:
    return zeros.end() if (zeros := _ZEROS.match(data, at)) else at
