"""WAV and its like, which are a header and then samples. Only the header's size says where those end."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from manymodal.media.framing.reading import (
    CutShort,
    Framed,
    Order,
    after_zeros,
    before_trailer,
    check_promise,
    is_stated,
    mended,
    number,
    steps,
    tag_end,
)

StartsFile = Callable[[bytes, int], bool]

_SCRAP_BYTES = 4096  # left over after the samples, this is too little to hold a word
_CHUNK_NAME = re.compile(rb"[\w ]{4}")


@dataclass(frozen=True)
class _Chunks:
    """How a format lays out its chunks."""

    order: Order
    size_bytes: int = 4
    alignment: int = 2
    name_bytes: int = 4
    counted: int = 0  # bytes of a chunk's own header that its size includes

    @property
    def header(self) -> int:
        return self.name_bytes + self.size_bytes

    def size(self, data: bytes, at: int) -> int:
        return max(0, number(data, at + self.name_bytes, self.size_bytes, self.order) - self.counted)

    def size_field(self, at: int, size: int) -> dict[int, bytes]:
        return {at + self.name_bytes: (size + self.counted).to_bytes(self.size_bytes, self.order)}

    def seek(self, data: bytes, at: int, name: bytes) -> int:
        for _ in steps():
            if at + self.header > len(data):
                raise CutShort
            if data.startswith(name, at):
                break
            size = self.size(data, at)
            at += self.header + size
            at += 0 if data.startswith(name, at) else -size % self.alignment  # some writers leave the padding out
        return at

    def end(self, data: bytes, at: int) -> int | None:
        """Of the chunk that starts here, after any padding."""
        at += self.alignment - len(data[at : at + self.alignment].ljust(self.alignment).lstrip(b"\0"))
        end = at + self.header + self.size(data, at)
        return end if _CHUNK_NAME.match(data, at) and end <= len(data) and data[at : at + 4] != b"data" else None


_AU_HEADER_BYTES = 24
_AIFF = _Chunks("big")
_CAF = _Chunks("big", size_bytes=8, alignment=1)
_W64 = _Chunks("little", size_bytes=8, alignment=8, name_bytes=16, counted=24)


@dataclass(frozen=True)
class SampleFiles:
    """Each reader takes the data and the place where its file starts."""

    starts_file: StartsFile

    def wav(self, data: bytes, start: int) -> Framed:
        chunks = _Chunks("big" if data.startswith(b"RIFX", start) else "little")
        at = chunks.seek(data, start + 12, b"data")
        if data.startswith(b"ds64", start + 12):  # RF64 has its sizes here, and becomes a plain WAV
            size, fields = number(data, start + 28, 8, "little"), {start: b"RIFF"}
        else:
            size, fields = chunks.size(data, at), {}
        return self._framed(data, start, chunks, at, size, fields)

    def w64(self, data: bytes, start: int) -> Framed:
        at = _W64.seek(data, start + 40, b"data")
        return self._framed(data, start, _W64, at, _W64.size(data, at), {})

    def aiff(self, data: bytes, start: int) -> Framed:
        at = _AIFF.seek(data, start + 12, b"SSND")
        return self._framed(data, start, _AIFF, at, _AIFF.size(data, at), {}, preamble=8)

    def caf(self, data: bytes, start: int) -> Framed:
        at = _CAF.seek(data, start + 8, b"data")
        size, end = self._extent(data, start, _CAF, at + _CAF.header, _CAF.size(data, at), preamble=4)
        return Framed(mended(data, start, end, _CAF.size_field(at, size)), end)

    def au(self, data: bytes, start: int) -> Framed:
        if (first := start + max(_AU_HEADER_BYTES, number(data, start + 4, 4))) > len(data):
            raise CutShort
        size, end = self._extent(data, start, _AIFF, first, number(data, start + 8, 4))
        return Framed(mended(data, start, first + size, {start + 8: size.to_bytes(4)}), end)

    def _framed(
        self, data: bytes, start: int, chunks: _Chunks, at: int, size: int, fields: dict[int, bytes], preamble: int = 0
    ) -> Framed:
        """For the formats in which the whole file is a chunk too."""
        outer_end = start + chunks.header + chunks.size(data, start)
        size, end = self._extent(data, start, chunks, at + chunks.header, size, preamble, outer_end)
        fields |= chunks.size_field(start, end - start - chunks.header) | chunks.size_field(at, size)
        return Framed(mended(data, start, end, fields), end)

    def _extent(
        self, data: bytes, start: int, chunks: _Chunks, first: int, size: int, preamble: int = 0, outer_end: int = 0
    ) -> tuple[int, int]:
        """The true size of the samples that begin at `first`, and the end of the file."""
        check_promise(data, first, size)
        at = first
        if is_stated(size) and size > preamble:
            at = min(first + size, len(data))
            end = self._after_trailer(chunks, data, at)
            limit = self._next_file(data, start, end)
            if limit - after_zeros(data, end) <= (0 if outer_end == limit else min(_SCRAP_BYTES, size // 8)):
                return at - first, end
        # The size is missing, or is that of the first buffer that was written.
        end = self._next_file(data, start, at)
        return before_trailer(data, at, end, partial(self._after_trailer, chunks)) - first, end

    def _after_trailer(self, chunks: _Chunks, data: bytes, at: int) -> int:
        for _ in steps():
            if self.starts_file(data, at) or not (end := tag_end(data, at) or chunks.end(data, at)) or end > len(data):
                break
            at = end
        return at

    def _next_file(self, data: bytes, start: int, at: int) -> int:
        """Where the file ends at the latest: another starts right here, or one of its own format further on."""
        for _ in steps():
            if at < 0 or self.starts_file(data, at):
                break
            at = data.find(data[start : start + 4], at + 1)
        return at if at >= 0 else len(data)
