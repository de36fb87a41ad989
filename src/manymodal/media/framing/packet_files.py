"""Formats that are a run of packets. A cut shows as a packet that promises more bytes than are left.

Each reader takes the data and the place where its file starts. A recording that states no length and stops between two
packets is whole.
"""

import re
import struct
import uuid
import zlib

from manymodal.media.framing.reading import (
    CutShort,
    Damaged,
    Framed,
    after_tags,
    before_trailer,
    check_promise,
    find,
    is_stated,
    mended,
    number,
    steps,
)

OGG = b"OggS\0\x02"
MATROSKA = b"\x1a\x45\xdf\xa3"
ASF = uuid.UUID("75b22630-668e-11cf-a6d9-00aa0062ce6c").bytes_le
PROGRAM_STREAM = b"\0\0\x01\xba"

_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
# The ids of all that a Matroska file, its segment and its clusters hold.
_ELEMENT = re.compile(
    rb"[\xa3\xa0\xe7\xa7\xab\xec\xbf]|\x58\x54|\x1f\x43\xb6\x75|\x18\x53\x80\x67|\x1a\x45\xdf\xa3|\x11\x4d\x9b\x74"
    rb"|\x15\x49\xa9\x66|\x16\x54\xae\x6b|\x1c\x53\xbb\x6b|\x19\x41\xa4\x69|\x10\x43\xa7\x70|\x12\x54\xc3\x67"
)
_BOX_NAME = re.compile(rb"[\w ]{4}")
_AVI_CHUNK = re.compile(rb"\d\d[a-z]{2}|ix\d\d|idx1|indx|JUNK|LIST|RIFF")
_ASF_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_FLV_SIZE = b"\0\x08filesize\0"
_TS_SYNC = 0x47
# Marks too long to occur by chance, with how far into their files they are.
_UNMISTAKABLE = {b"WAVEfmt ": 8, b"fLaC\0\0\0\x22": 0, b"fLaC\x80\0\0\x22": 0, OGG + bytes(8): 0, b"ftypM4A ": 4}


def ogg(data: bytes, start: int) -> Framed:
    """One link of a chain."""
    at, is_past_openings = start, False
    latest: dict[bytes, tuple[int, bool]] = {}  # each stream's last page: its number, and whether a packet is left open
    for _ in steps():
        if at >= len(data) or not b"OggS".startswith(data[at : at + 4]):
            if (resumed := find(data, b"OggS\0", at)) < len(data) and not data.startswith(OGG, resumed):
                raise Damaged
            break
        if (opens := data.startswith(OGG, at)) and is_past_openings:
            break
        is_past_openings |= not opens
        lacing = data[at + 27 : at + 27 + (count := number(data, at + 26, 1))]
        if (end := at + 27 + count + sum(lacing)) > len(data):
            raise CutShort
        serial, page = data[at + 14 : at + 18], number(data, at + 18, 4, "little")
        # FFmpeg passes over a bad page. A listener who joins a broadcast gets its headers, and then a later page.
        if not _is_intact(data[at:end]) or (serial in latest and page > latest[serial][0] + 1 > 3):
            raise Damaged
        latest[serial], at = (page, lacing.endswith(b"\xff")), end
    if any(is_open for _, is_open in latest.values()):
        raise CutShort
    return Framed(data[start:at], at)


def _is_intact(page: bytes) -> bool:
    """Ogg's checksum is zlib's, with the bits in the other order and no inversion."""
    blanked = (page[:22] + bytes(4) + page[26:]).translate(_BITS_REVERSED)
    checksum = zlib.crc32(blanked, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4).translate(_BITS_REVERSED) == page[22:26]


def matroska(data: bytes, start: int) -> Framed:
    at, fields, segment_end = start, {}, 0
    for _ in steps():
        if not (element := _ELEMENT.match(data, at)) or (element[0] == MATROSKA and at > start):
            break
        # The first set bit says how many bytes the size has. All ones mean that it is unknown.
        width = 9 - number(data, element.end(), 1).bit_length()
        if width > 8 or (body := element.end() + width) > len(data):
            break  # a browser's recorder ends each of its chunks on the first byte of the next block
        unknown = (1 << 7 * width) - 1
        size = number(data, element.end(), width) & unknown
        if element[0] == _SEGMENT:
            if size != unknown:
                check_promise(data, body, size)
                segment_end = body + size if is_stated(size) else 0
            fields[element.end()] = (2 * unknown + 1).to_bytes(width)
        elif size != unknown:
            if body + size > len(data):
                if at == segment_end:
                    break  # junk that only looks like an element
                raise CutShort
            body += size
        at = body
    if data.find(_CLUSTER, at, find(data, MATROSKA, at)) >= 0:
        raise Damaged
    return Framed(mended(data, start, at, {} if at == segment_end else fields), at)


def mp4(data: bytes, start: int) -> Framed:
    at, last = start, b""
    for _ in steps():
        size, name = number(data, at, 4), data[at + 4 : at + 8]
        size = number(data, at + 8, 8) if size == 1 else size or len(data) - at
        if not _BOX_NAME.match(name) or size < 8 or (name == b"ftyp" and at > start):
            break
        if at + size > len(data):
            if name in (b"moov", b"moof") or (name == b"mdat" and is_stated(size)):
                raise CutShort
            if name != b"mdat":
                break  # junk that only looks like a box
            size = len(data) - at
        at, last = at + size, name
    if last == b"moof":
        raise CutShort
    # The index may point past the last box that makes sense, so what follows it stays.
    end = following - 4 if (following := data.find(b"ftyp", at + 4)) >= 0 else len(data)
    return Framed(data[start:end], end)


def avi(data: bytes, start: int) -> Framed:
    at = start
    for _ in steps():
        if not _AVI_CHUNK.match(data, at) or (data.startswith(b"AVI ", at + 8) and at > start):
            break
        size = number(data, at + 4, 4, "little")
        if data.startswith(b"RIFF", at) or data.startswith(b"movi", at + 8):
            check_promise(data, at + 8, size)
            at += 12
        elif (at := at + 8 + size + size % 2) > len(data) + 1:
            raise CutShort
    end = following - 8 if (following := data.find(b"AVI LIST", at + 8)) >= 0 else len(data)
    return Framed(data[start:end], end)


def asf(data: bytes, start: int) -> Framed:
    packets = start + number(data, start + 16, 8, "little")
    if packets + 50 > len(data) or (properties := data.find(_ASF_PROPERTIES, start, packets)) < 0:
        raise CutShort
    is_broadcast = number(data, properties + 88, 1) & 1
    if not is_broadcast:
        check_promise(data, packets, number(data, packets + 16, 8, "little"))
    end, at, size = find(data, ASF, packets), packets + 50, number(data, properties + 92, 4, "little")
    for _ in steps():
        if not size or not data.startswith(b"\x82", at, end):  # how each packet opens
            break
        if (at := at + size) > end:
            raise CutShort
    return Framed(data[start:end], end)


def flv(data: bytes, start: int) -> Framed:
    if 0 <= (field := data.find(_FLV_SIZE, start, start + 1024)) < len(data) - 32:
        (size,) = struct.unpack_from(">d", data, field + len(_FLV_SIZE))
        check_promise(data, start, int(size) if 0 < size < 2**63 else 0)
    at = start + number(data, start + 5, 4) + 4
    for _ in steps():
        if number(data, at, 1) not in (8, 9, 18) or number(data, at + 8, 3):  # sound, picture or script, of stream 0
            break
        if (at := at + 11 + number(data, at + 1, 3) + 4) > len(data) + 4:
            raise CutShort
    # Each packet is followed by its size, so a file that ends in one has more of them after this place.
    last = (end := find(data, b"FLV\x01", at)) - 4 - number(data, end - 4, 4)
    if at < last < end - 15 and number(data, last + 1, 3) == end - last - 15:
        raise Damaged
    return Framed(data[start:at], at)


def program_stream(data: bytes, start: int) -> Framed:
    at = start
    for _ in steps():
        if not data.startswith(b"\0\0\x01", at) or (code := number(data, at + 3, 1)) < 0xB9:
            if (at := data.find(PROGRAM_STREAM, at)) < 0:
                break
        elif code == 0xB9:  # the end code, which many writers leave out
            at += 4
        elif code == 0xBA:
            at += 14 + (number(data, at + 13, 1) & 7) if number(data, at + 4, 1) >> 6 == 1 else 12
        else:
            at += 6 + number(data, at + 4, 2)
        if at > len(data):
            raise CutShort
    return Framed(data[start:], len(data))


def transport_stream(data: bytes, start: int) -> Framed:
    """Blu-ray and camcorders put four bytes of time before each packet."""
    before = 0 if data[start] == data[start + 188] == _TS_SYNC else 4
    marks = data[start + before :: 188 + before]
    end = start + (188 + before) * (len(marks) - len(marks.lstrip(bytes([_TS_SYNC]))))
    if end > len(data):
        raise CutShort
    # With much left over, it has lost its step, which FFmpeg finds again.
    end = end if len(data) - after_tags(data, end) < 1 << 16 and data.count(b"\0\0\x01", end) < 2 else len(data)
    return Framed(data[start:end], end)


def bare_frames(data: bytes, start: int) -> Framed:
    """FLAC, MP3 or AAC, which go on until another file starts. An MP3's first frame may state its size."""
    frame = data[start : start + 64]
    if (xing := max(frame.find(b"Xing"), frame.find(b"Info"))) >= 0:
        if (flags := number(frame, xing + 4, 4)) & 2:
            check_promise(data, start, number(frame, xing + (12 if flags & 1 else 8), 4))
    elif frame.startswith(b"VBRI", 36):
        check_promise(data, start, number(frame, 46, 4))
    found = ((data.find(mark, start + offset + 1), offset) for mark, offset in _UNMISTAKABLE.items())
    end = min((at - offset for at, offset in found if at >= 0), default=len(data))
    return Framed(data[start : before_trailer(data, start, end)], end)
