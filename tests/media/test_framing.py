"""A file is read to its true end, whatever is round it, and refused if it shows that it was cut."""

import io
import itertools
import re
import struct
import zlib
from functools import cache

import numpy as np
import pytest
from PIL import Image

from manymodal.core.errors import InvalidRequest
from manymodal.media.audio import decode_audio, read_recording
from manymodal.media.images import FORMATS, decode_image
from manymodal.media.video import sample_frames
from tests.support.clips import compressed, tone, wav
from tests.support.pictures import encoded
from tests.support.recordings import FRAGMENTED, filmed, hissing_tone, recorded

SAMPLE_FILES = {
    "wav": ("wav", "pcm_s16le", None),
    "rf64": ("wav", "pcm_s24le", {"rf64": "always"}),
    "w64": ("w64", "pcm_s16le", None),
    "aiff": ("aiff", "pcm_s16be", None),
    "caf": ("caf", "pcm_s16le", None),
    "au": ("au", "pcm_s16be", None),
    "mp3": ("mp3", "mp3", None),
}
PACKET_FILES = {
    "flac": ("flac", "flac", None),
    "opus": ("ogg", "libopus", {"page_duration": "200000"}),
    "ogg flac": ("ogg", "flac", None),
    "webm": ("webm", "libopus", None),
    "fragmented mp4": ("mp4", "alac", FRAGMENTED),
    "asf": ("asf", "mp2", None),
    "mpeg": ("mpeg", "mp2", None),
    "mpegts": ("mpegts", "mp2", None),
    "flv": ("flv", "mp3", None),
    "avi": ("avi", "mp2", None),
}
AUDIO = SAMPLE_FILES | PACKET_FILES
VIDEO = [
    ("mp4", "libx264", FRAGMENTED),
    ("webm", "libvpx", None),
    ("avi", "mpeg4", None),
    ("mpegts", "libx264", None),
    ("mpeg", "mpeg1video", None),
    ("vob", "mpeg2video", None),
    ("flv", "flv", None),
    ("asf", "wmv2", None),
    ("gif", "gif", None),
    ("ogg", "libvpx", None),
]
ID3V2 = b"ID3\x03\0\0\0\0\x40\0" + b"TIT2\0\0\0\x05\0\0\0Talk".ljust(8192, b"\0")
ID3V1 = b"TAG" + b"Talk".ljust(125, b"\0")
APE_ITEM = struct.pack("<II", 6000, 0) + b"Comment\0" + b"la " * 2000
APE_HEADER, APE_FOOTER = (
    b"APETAGEX" + struct.pack("<IIIIQ", 2000, len(APE_ITEM) + 32, 1, flags, 0) for flags in (0xA0000000, 0x80000000)
)
APE = APE_HEADER + APE_ITEM + APE_FOOTER
JUNK = np.random.default_rng(0).bytes(700)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8))


@cache
def audio(name, piped=False):
    format, codec, options = AUDIO[name]
    return recorded(format, codec, hissing_tone(2), piped=piped, options=options)


def seconds(data):
    return float(read_recording(data, "here").seconds)


def frame_count(data):
    return len(list(sample_frames(data, "here", lambda seconds: 1000)))


def assert_refused(read, data, reason="cut short"):
    with pytest.raises(InvalidRequest, match=f"^here: .*({reason})"):
        read(data)


def cuts(data):
    return [data[: len(data) * tenths // 10 + 31] for tenths in (3, 5, 9)]


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("name", AUDIO)
def test_audio_is_read_whole_among_tags_junk_and_other_files(name, piped):
    data = audio(name, piped)
    assert (whole := seconds(data)) == pytest.approx(2, abs=0.06)  # encoders pad
    assert seconds(ID3V2 + data + APE + ID3V1) == seconds(data + ID3V2) == whole
    assert seconds(data + JUNK) == pytest.approx(whole, abs=0.01)
    assert seconds(data + ID3V1 + data) == pytest.approx(2 * whole, abs=0.06)


@pytest.mark.parametrize(("name", "piped"), [*((name, False) for name in AUDIO), *((x, True) for x in PACKET_FILES)])
def test_cut_audio_is_refused(name, piped):
    for part in cuts(audio(name, piped)):
        assert_refused(seconds, part)


@pytest.mark.parametrize("name", ["wav", "aiff", "opus", "webm", "flac"])
def test_a_cut_in_the_last_of_several_files_is_refused(name):
    assert_refused(seconds, audio(name) + cuts(audio(name))[1])


@pytest.mark.parametrize(
    ("name", "mark"), [("mpeg", b"\0\0\x01\xba"), ("flac", b"\xff\xf8"), ("fragmented mp4", b"....mdat")]
)
def test_a_cut_between_two_packets_is_refused_where_it_shows(name, mark):
    places = [found.start() for found in re.finditer(mark, audio(name), re.DOTALL)]
    assert_refused(seconds, audio(name)[: places[len(places) // 2]])


def test_a_live_recording_may_stop_between_packets():
    ogg = audio("opus", piped=True)
    assert 0.5 < seconds(ogg[: ogg.index(b"OggS", len(ogg) // 2)]) < 1.5
    # As a browser writes it: clusters of unknown size, and the first byte of the block to come.
    webm = re.sub(rb"(\x1f\x43\xb6\x75)[\x40-\x7f].", b"\\1\x7f\xff", audio("webm", piped=True), flags=re.DOTALL)
    assert webm != audio("webm", piped=True)
    assert seconds(webm + b"\xa3") == seconds(audio("webm", piped=True))
    assert_refused(seconds, webm[: len(webm) // 2])


@pytest.mark.parametrize("name", ["opus", "webm", "flv"])
def test_a_hole_in_the_middle_is_refused(name):
    data = recorded(
        *AUDIO[name][:2], hissing_tone(2), piped=True, options=AUDIO[name][2] or {"cluster_time_limit": "200"}
    )
    assert_refused(seconds, data[: len(data) // 3] + data[len(data) // 2 :], "damaged|cut short")


@pytest.mark.parametrize(
    ("riff_size", "data_size"),
    [(None, 63_000), *itertools.product([None, 0, 8036, 0xFFFFFFFF], [None, 0, 8000, 64_044, 0x7FFFF000, 0xFFFFFFFF])],
)
def test_a_wav_with_wrong_sizes_gives_all_its_samples(riff_size, data_size):
    data = bytearray(whole := wav(tone(2)))
    for place, size in ((4, riff_size), (40, data_size)):
        if size is not None:
            data[place : place + 4] = size.to_bytes(4, "little")
    assert np.array_equal(decode_audio(bytes(data), "here", 16000), decode_audio(whole, "here", 16000))


def test_chunks_after_the_samples_are_not_heard():
    notes = b"LIST" + struct.pack("<I", 9000) + b"INFO".ljust(9000, b"x")
    assert seconds(audio("wav") + notes) == seconds(audio("wav", piped=True) + notes) == 2


def test_an_aiff_whose_size_is_too_small():
    data = audio("aiff")
    at = data.index(b"SSND") + 4
    assert seconds(data[:at] + (4008).to_bytes(4) + data[at + 4 :]) == 2


@pytest.mark.parametrize("format", ["WAV", "W64", "AIFF"])
def test_joined_files_that_end_in_padding(format):
    data = wav(tone(1)[1:], subtype="PCM_24", format=format)
    assert seconds(data * 3) == pytest.approx(3, abs=0.001)


def test_joined_files_may_differ_in_rate_and_format():
    parts = [wav(tone(1, 300, 8000), 8000), wav(tone(1, 600, 44100), 44100, format="FLAC"), wav(tone(1, 900))]
    heard = decode_audio(b"".join(parts), "here", 16000).reshape(3, 16000)
    assert np.abs(np.fft.rfft(heard)).argmax(axis=1).tolist() == [300, 600, 900]
    mp3s = (compressed(tone(1, rate=rate), rate, "mp3", "mp3") for rate in (24000, 44100))
    assert seconds(b"".join(mp3s)) == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(("format", "codec", "options"), VIDEO, ids=[row[0] for row in VIDEO])
def test_video_is_read_whole_or_refused(format, codec, options, piped):
    data = filmed(format, codec, piped=piped, options=options)
    assert frame_count(data) == frame_count(ID3V2 + data + JUNK) == 20
    assert_refused(frame_count, data + data, "joined|damaged")
    for part in cuts(data):
        assert_refused(frame_count, part)


def test_an_mpeg_video_cut_between_two_packs_is_refused():
    data = filmed("vob", "mpeg2video")
    assert_refused(frame_count, data[: len(data) // 4096 * 2048])


def pixels(data):
    return np.asarray(decode_image(data, "here"))


def chunk(name, body):
    return len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)


@pytest.mark.parametrize(
    ("format", "spoil"),
    [
        ("JPEG", lambda data: data[:-2]),
        ("JPEG", lambda data: data + JUNK),
        ("PNG", lambda data: data[:-12]),
        ("PNG", lambda data: data[:-12] + chunk(b"tEXt", b"Title\0Noise")[:-9]),
        ("PNG", lambda data: data[:33] + chunk(b"tEXt", b"Title\0Noise")[:-4] + bytes(4) + data[33:]),
        ("PNG", lambda data: data + JUNK),
        ("GIF", lambda data: data[:-1]),
        ("GIF", lambda data: data + JUNK),
        ("WEBP", lambda data: data + JUNK),
    ],
)
def test_a_whole_picture_in_a_sloppy_file(format, spoil):
    data = encoded(NOISE, format)
    assert np.array_equal(pixels(spoil(data)), Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize(
    "options", [{"progressive": True}, {"optimize": True}, {"restart_marker_blocks": 2}, {"subsampling": 0}]
)
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_every_kind_of_jpeg_is_read_as_pillow_reads_it(mode, options):
    for picture in (NOISE, Image.new("RGB", (33, 17), "red")):
        data = encoded(picture.convert(mode), "JPEG", **options)
        assert np.array_equal(pixels(data), Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize(("format", "frames"), [*((x, 1) for x in FORMATS), *((x, 5) for x in ("GIF", "PNG", "WEBP"))])
def test_a_cut_picture_is_refused_even_if_its_first_frame_is_whole(format, frames):
    others = {"save_all": True, "append_images": [NOISE.rotate(9 * n) for n in range(1, frames)]} if frames > 1 else {}
    data = encoded(NOISE, format, **others)
    assert pixels(data).shape == (64, 96, 3)
    for part in cuts(data):
        assert_refused(pixels, part, "cut short|not an image")


def test_a_cut_jpeg_is_refused_although_it_has_been_given_an_end_mark():
    assert_refused(pixels, cuts(encoded(NOISE, "JPEG"))[1] + b"\xff\xd9")
