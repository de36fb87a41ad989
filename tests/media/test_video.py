import numpy as np
import pytest

from manymodal.core.errors import InvalidRequest
from manymodal.media.video import sample_frames
from tests.support.clips import tone, video, wav


@pytest.mark.parametrize(
    ("format", "codec"),
    [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("matroska", "libx264"), ("avi", "mpeg4"), ("mpegts", "libx264")],
)
@pytest.mark.parametrize("count", [3, 21])
def test_frames_are_spread_evenly_from_first_to_last(format, codec, count):
    lengths = []
    data = video(range(0, 242, 2), format=format, codec=codec)
    frames = list(sample_frames(data, "here", lambda seconds: lengths.append(seconds) or count))
    assert lengths == [pytest.approx(12.1)]
    levels = [float(np.asarray(image).mean()) for image, _ in frames]
    assert (levels[0], levels[-1]) == pytest.approx((0, 240), abs=4)
    # Sparse samples move to the nearest keyframe, and here those are 20 levels apart.
    assert levels == pytest.approx(np.linspace(0, 240, count).tolist(), abs=4 + 10 * (count == 3))


def test_a_variable_frame_rate_is_sampled_by_time():
    times = [*range(30), *range(40, 241, 10)]  # tenths of a second: a burst, then one frame a second
    frames = sample_frames(video(times, times=times), "here", lambda seconds: 25)
    assert [np.asarray(image).mean() for image, _ in frames] == pytest.approx(range(0, 241, 10), abs=6)


def test_a_phones_rotation_is_applied():
    ((image, _),) = sample_frames(video([9], rotation=-90), "here", lambda seconds: 4)
    assert image.size == (48, 64)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"not a video", "not a whole video file"),
        (lambda: video(range(50))[:1500], "cut short"),
        (lambda: video(range(200), format="matroska")[:4000], "cut short"),
        (lambda: wav(tone(1)), "no video stream"),
    ],
)
def test_what_is_no_usable_video_is_refused(make, reason):
    with pytest.raises(InvalidRequest, match=f"^here: .*{reason}"):
        list(sample_frames(make(), "here", lambda seconds: 4))
