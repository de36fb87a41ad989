"""Pictures. An animation is checked to its end, although only its first frame may be wanted."""

import zlib

from manymodal.media.framing.reading import CutShort, Framed, number, steps

_PNG = b"\x89PNG\r\n\x1a\n"
_ANIMATION_CHUNKS = (b"acTL", b"fcTL", b"fdAT")
_CHECKSUM_BYTES = 8  # zlib's and the chunk's, which follow the last pixel
_END_OF_JPEG = b"\xff\xd9"
_READ_AHEAD_BYTES = 10  # that libjpeg wants past the last pixel


def mended_picture(data: bytes) -> bytes:
    """What to give Pillow, so that it reads a whole picture and fails on any other."""
    if data.startswith(b"GIF8"):
        return gif(data, 0).file
    if data.startswith(_PNG):
        return _png(data)
    return _jpeg(data) if data.startswith(b"\xff\xd8") else data


def gif(data: bytes, start: int) -> Framed:
    def palette_bytes(flags_at: int) -> int:
        return 6 << (flags & 7) if (flags := number(data, flags_at, 1)) & 0x80 else 0

    at, awaits_frame = start + 13 + palette_bytes(start + 10), True
    for _ in steps():
        if data.startswith(b",", at):
            at, awaits_frame = at + 11 + palette_bytes(at + 9), False
        elif data.startswith(b"!", at):
            at, awaits_frame = at + 2, awaits_frame or data.startswith(b"\xf9", at + 1)
        elif data.startswith(b"\0", at):  # a stray terminator
            at += 1
            continue
        else:
            break
        for _ in steps():
            if at > len(data):
                raise CutShort
            size = number(data, at, 1)
            at += 1 + size
            if not size:
                break
    if awaits_frame and at >= len(data):
        raise CutShort
    end = at + 1 if data.startswith(b";", at) else len(data)
    return Framed(data[start:end], end)


def _png(data: bytes) -> bytes:
    """Without damaged notes, as viewers read it, and without later frames, for which Pillow would set memory aside."""
    view, at, kept, frames_owed = memoryview(data), len(_PNG), bytearray(_PNG), 0
    for _ in steps():
        name, end = data[at + 4 : at + 8], at + 12 + number(data, at, 4)
        if len(name) < 4 or not name.isalpha() or name == b"IEND":
            break
        if end > len(data) + _CHECKSUM_BYTES and name in (b"IDAT", b"fdAT"):
            raise CutShort
        frames_owed += number(data, at + 8, 4) if name == b"acTL" else -(name == b"fcTL")
        is_needed = name[:1].isupper() or name == b"tRNS"
        if is_needed or (
            name not in _ANIMATION_CHUNKS and zlib.crc32(view[at + 4 : end - 4]) == number(data, end - 4, 4)
        ):
            kept += view[at:end]
        at = end
    if frames_owed > 0 and name != b"IEND":
        raise CutShort
    return bytes(kept)


def _jpeg(data: bytes) -> bytes:
    """Told that a JPEG ends, libjpeg paints what is missing grey. With no end mark, it reads it if it is all there.

    That holds only for a picture that comes in one scan.
    """
    at, components = 2, 0
    for _ in steps():
        marker = number(data, at, 2)
        if marker < 0xFFC0 or marker == 0xFFDA:
            break
        if marker in (0xFFC0, 0xFFC1):
            components = number(data, at + 9, 1)
        at += 1 if marker == 0xFFFF else 2 + number(data, at + 2, 2)
    if marker != 0xFFDA or number(data, at + 4, 1) != components:
        return data
    end = data.find(_END_OF_JPEG, at)
    return b"".join([memoryview(data)[: end if end >= 0 else None], bytes(_READ_AHEAD_BYTES)])
