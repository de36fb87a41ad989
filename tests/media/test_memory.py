"""Decoding waits its turn for memory, and takes no more than it has reserved."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from manymodal.core.errors import InvalidRequest, QueueFull
from manymodal.media import images, video
from manymodal.media.allowance import DECODING, Allowance
from manymodal.media.audio import decode_audio
from manymodal.media.fetch import FetchPolicy, fetch
from manymodal.media.images import decode_image, decoded_image
from manymodal.media.time_limit import TimeLimit
from tests.support import clips
from tests.support.peaks import traced
from tests.support.pictures import drawing, encoded
from tests.support.running import wait_until

DECODERS = {
    "image": lambda: decode_image(encoded(drawing("red")), "here"),
    "audio": lambda: decode_audio(clips.wav(clips.tone(1)), "here", 16000),
    "video": lambda: list(video.sample_frames(clips.video([1, 2]), "here", lambda seconds: 2)),
}
EIGHT_AT_ONCE = """
import io, re, resource
from concurrent.futures import ThreadPoolExecutor
from PIL import Image
from manymodal.media.images import decode_image

def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

before = kilobytes("VmRSS")
Image.new("RGBA", (8900, 8900), (200, 0, 0, 128)).save(file := io.BytesIO(), "PNG", compress_level=1)
list(ThreadPoolExecutor(8).map(lambda _: decode_image(file.getvalue(), "here", 512 * 512).size, range(8)))
print(kilobytes("VmHWM") - before, kilobytes("VmRSS") - before)
"""


def test_jobs_start_in_order_and_one_too_large_runs_alone():
    allowance, started = Allowance(10), []

    def job(size):
        with allowance.reserved(size):
            started.append((size, allowance.used))

    with ThreadPoolExecutor() as pool, allowance.reserved(6):
        for count, size in enumerate((50, 1), 1):
            pool.submit(job, size)
            wait_until(lambda count=count: len(allowance._waiting) == count)
        assert not started
    assert started == [(50, 10), (1, 1)]


@pytest.mark.parametrize("kind", DECODERS)
def test_decoding_waits_for_memory_until_its_request_is_given_up(kind):
    limit = TimeLimit()

    def decode():
        with limit.applied():
            DECODERS[kind]()

    with ThreadPoolExecutor() as pool, DECODING.reserved(DECODING.total):
        waiting = pool.submit(decode)
        wait_until(lambda: DECODING._waiting)
        limit.cancelled = True
        assert isinstance(waiting.exception(20), QueueFull)
    DECODERS[kind]()
    assert DECODING.used == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_eight_huge_pictures_take_the_memory_of_one_and_give_it_back():
    peak, kept = map(int, subprocess.check_output([sys.executable, "-c", EIGHT_AT_ONCE]).split())
    assert peak < 450_000 and kept < 100_000


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("P", "GIF"), ("1", "PNG"), ("I;16", "PNG"), ("RGB", "JPEG"), ("CMYK", "TIFF")],
)
def test_a_huge_picture_is_shrunk_and_keeps_its_look_and_its_stated_size(monkeypatch, mode, format):
    picture, exif = drawing("black", size=(1603, 1201)), Image.Exif()
    exif[0x0112] = 6
    deep = Image.fromarray(np.asarray(picture.convert("L")).astype(np.uint16) * 257)
    data = encoded(deep if mode == "I;16" else picture.convert(mode), format, exif=exif)
    whole = decode_image(data, "here", 100 * 100)
    assert sorted(whole.size) == [1201, 1603]
    monkeypatch.setattr(images, "ORDINARY_PIXELS", 1000)
    with decoded_image(data, "here", 100 * 100) as (small, size):
        assert size == whole.size and 4 <= small.width * small.height / 100**2 < 16
        assert np.abs(np.asarray(small, float) - np.asarray(whole.resize(small.size))).mean() < 2


def test_huge_frames_are_shrunk(monkeypatch):
    monkeypatch.setattr(images, "ORDINARY_PIXELS", 1000)
    ((frame, _),) = video.sample_frames(clips.video([90], size=(640, 480)), "here", lambda seconds: 1, 64 * 48)
    assert (frame.size, np.asarray(frame).mean()) == ((128, 96), pytest.approx(90, abs=3))


def test_what_would_need_more_than_any_job_may_have_is_refused(monkeypatch):
    for module in (images, video):
        monkeypatch.setattr(module, "LARGEST_JOB_BYTES", 1 << 20)
    assert decode_image(encoded(drawing("red"), "PNG"), "here")
    for decode in (lambda: decode_image(encoded(drawing("red"), "WEBP"), "here"), DECODERS["video"]):
        with pytest.raises(InvalidRequest, match="Send it smaller"):
            decode()
    with pytest.raises(InvalidRequest, match="along a side"):
        decode_image(encoded(Image.new("1", (1, 70_000))), "here")


def test_long_audio_is_never_held_at_its_own_rate():
    data = clips.wav(np.zeros((96_000 * 20, 2), np.int16), 96_000, format="FLAC")
    with traced() as peak:
        samples = decode_audio(data, "here", 16000)
    assert peak() < samples.nbytes + (4 << 20)


def test_a_data_url_of_escapes_costs_about_its_size():
    url = "data:;base64," + "%41%42a%43" * 100_000
    with traced() as peak:
        assert fetch(url, "here", FetchPolicy()) == b"\0\x16\x82" * 100_000
    assert peak() < 4 * len(url)
