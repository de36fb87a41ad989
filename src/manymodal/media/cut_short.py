"""Notices a cut-off file in the formats that FFmpeg would simply play as far as they go."""

_SLACK_BYTES = 128  # writers disagree about padding and trailing tags
_STREAMED_WAV = 0x7FFF0000  # a writer that cannot go back to the header puts a huge size there


def is_cut_short(data: bytes) -> bool:
    return len(data) + _SLACK_BYTES < (_wav_size(data) or _matroska_size(data) or _mp3_size(data))


def _wav_size(data: bytes) -> int:
    size = int.from_bytes(data[4:8], "little")
    return size + 8 if data[:4] == b"RIFF" and size < _STREAMED_WAV else 0


def _matroska_size(data: bytes) -> int:
    start = data.find(b"\x18\x53\x80\x67", 0, 128) + 4  # the segment, which holds all the rest
    if data[:4] != b"\x1a\x45\xdf\xa3" or not 4 <= start < len(data):
        return 0
    # The first set bit says how many bytes the size has. All ones mean that it is unknown.
    length = 9 - data[start].bit_length()
    mask = (1 << 7 * length) - 1
    size = int.from_bytes(data[start : start + length]) & mask
    return 0 if size == mask else start + length + size


def _mp3_size(data: bytes) -> int:
    tag = 10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(data[6:10])) if data[:3] == b"ID3" else 0
    frame = data[tag : tag + 64]
    start = max(frame.find(b"Xing"), frame.find(b"Info"))
    flags = int.from_bytes(frame[start + 4 : start + 8])
    if frame[:1] != b"\xff" or start < 0 or not flags & 2:
        return 0
    field = start + (12 if flags & 1 else 8)
    return int.from_bytes(frame[field : field + 4])
