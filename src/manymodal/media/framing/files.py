"""The audio or video files in some bytes. There are several where a client has joined them end to end."""

import re
from collections.abc import Callable, Iterator

from manymodal.media.framing import packet_files
from manymodal.media.framing.picture_files import gif
from manymodal.media.framing.reading import Framed, after_tags, after_zeros, steps
from manymodal.media.framing.sample_files import SampleFiles

_Reader = Callable[[bytes, int], Framed]

_MARK_BYTES = 4


def _reader_at(data: bytes, at: int) -> _Reader | None:
    return next((reader for signature, reader in _READERS if signature.match(data, at)), None)


def _is_tagged_frames(data: bytes, at: int) -> bool:
    """MP3 and AAC have no signature to speak of, so only a tag before them shows where they start."""
    return data.startswith(b"ID3", at) and data.startswith(b"\xff", after_zeros(data, after_tags(data, at)))


def _starts_file(data: bytes, at: int) -> bool:
    """Here, or after some padding."""
    return bool(_reader_at(data, at) or _reader_at(data, after_zeros(data, at)) or _is_tagged_frames(data, at))


_samples = SampleFiles(_starts_file)
_SIGNATURES: dict[bytes, _Reader] = {
    rb"(RIFF|RIFX|RF64|BW64)....WAVE": _samples.wav,
    rb"riff\x2e\x91\xcf\x11": _samples.w64,
    rb"FORM....AIF[FC]": _samples.aiff,
    rb"caff\0\x01\0\0": _samples.caf,
    rb"\.snd\0\0": _samples.au,
    rb"RIFF....AVI ": packet_files.avi,
    rb"fLaC[\0\x80]\0\0\x22": packet_files.bare_frames,
    rb"\0...(ftyp|moov|wide|mdat)": packet_files.mp4,
    rb"FLV\x01.\0\0\0": packet_files.flv,
    rb"GIF8[79]a": gif,
    re.escape(packet_files.OGG): packet_files.ogg,
    re.escape(packet_files.MATROSKA): packet_files.matroska,
    re.escape(packet_files.ASF): packet_files.asf,
    re.escape(packet_files.PROGRAM_STREAM): packet_files.program_stream,
    rb"(G.{187}){3}|(....G.{187}){3}": packet_files.transport_stream,
}
_READERS = [(re.compile(signature, re.DOTALL), reader) for signature, reader in _SIGNATURES.items()]


def whole_files(data: bytes) -> Iterator[bytes]:
    """Each without the tags and junk round it, and with true sizes in its header. Raises if one is cut short."""
    at = 0
    for _ in steps():
        start = _content_from(data, at)
        reader = packet_files.bare_frames if data.startswith(b"\xff", start) else _reader_at(data, start)
        if reader is None:
            yield data[at:]
            return
        file, at = reader(data, start)
        yield file
        if not (_starts_file(data, at) or _starts_file(data, after_tags(data, at))):
            at = _next_like(data, start, after_tags(data, at), reader)
        if at < 0:
            return


def _content_from(data: bytes, at: int) -> int:
    at = after_tags(data, at)
    return at if _reader_at(data, at) else after_zeros(data, at)


def _next_like(data: bytes, start: int, at: int, reader: _Reader) -> int:
    """Where another file of the same format starts after some junk, or -1."""
    for _ in steps():
        if (at := data.find(data[start : start + _MARK_BYTES], at)) < 0 or _reader_at(data, at) == reader:
            break
        at += 1
    return at
