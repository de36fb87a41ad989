"""Frames spread evenly in time over a video file, decoding as little as it can between them."""

import bisect
from collections import deque
from collections.abc import Callable, Generator, Iterator
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from av import Packet, VideoFrame, VideoStream
from av.container import InputContainer
from PIL import Image

from manymodal.media.allowance import DECODING, LARGEST_JOB_BYTES
from manymodal.media.containers import opened, refusing
from manymodal.media.framing.files import whole_files
from manymodal.media.images import MAX_PIXELS, reduction
from manymodal.media.rgb import shrunk_rgb
from manymodal.media.time_limit import check_time
from manymodal.media.unusable import Unusable

_MAX_FRAMES = 1_000_000
# With samples further apart than this, a nearby keyframe does as well and costs one frame's decoding.
_SPARSE_SECONDS = 2
_HD_PIXELS = 2048 * 1152  # frames may grow to this size whatever the header says, as those of a call do
_ALIGNMENT = 128  # decoders count a frame's padding among its pixels
# The most frames that a decoder keeps to refer to, with the one that it is writing and the one being shown.
_FRAMES_HELD = {"h264": 18, "hevc": 18, "vvc": 18, "vp9": 10, "libdav1d": 12}
_FEW_FRAMES_HELD = 5
_DEEPEST_PIXEL_BITS = 48
_CONVERTING_BYTES = 16  # for each pixel that is shown
_PROBE_BYTES = 64 << 20
_JOINED = "the data is several videos joined end to end. Send each as a part of its own"
_DAMAGED = "the video is damaged or cut short"


class Timeline(NamedTuple):
    """In seconds."""

    times: list[float]  # of each sampled frame, from the video's first
    seconds: float  # the video's length


class _Survey(NamedTuple):
    times: list[int]
    keyframes: list[int]
    tick: Fraction  # in seconds
    max_pixels: int  # that the decoder may meet
    memory: int

    @property
    def seconds(self) -> float:
        count = len(self.times)
        return float((self.times[-1] - self.times[0]) * self.tick * count / max(1, count - 1))


def sample_frames(
    data: bytes, where: str, choose_count: Callable[[float], int], wanted_pixels: int = MAX_PIXELS
) -> Generator[tuple[Image.Image, Timeline], None, None]:
    """Yield each frame as a player shows it, with the times of them all. `choose_count` is given the seconds.

    Memory is reserved until the generator is closed. Huge frames come with not much more than `wanted_pixels`.
    """
    with refusing(where):
        file, survey = _survey(data, where, wanted_pixels)
        wanted = _sample_times(survey, choose_count(survey.seconds))
        timeline = Timeline([float((time - survey.times[0]) * survey.tick) for time in wanted], survey.seconds)
        with DECODING.reserved(len(data) + survey.memory), opened(file, "video", survey.max_pixels) as container:
            stretch = float(_picture_stream(container).sample_aspect_ratio or 1)
            for frame in _frames_at(container, wanted, survey, where):
                yield _as_shown(frame, stretch, wanted_pixels), timeline


def _sample_times(survey: _Survey, count: int) -> list[int]:
    times, keyframes, tick = survey.times, survey.keyframes, survey.tick
    if count >= len(times):
        return times
    targets = np.linspace(times[0], times[-1], count).tolist()
    spacing = (times[-1] - times[0]) / max(1, count - 1)
    reach = spacing / 2 if spacing * tick > _SPARSE_SECONDS and keyframes else -1
    near = ((_nearest(keyframes or times, target), target) for target in targets[1:-1])
    between = sorted(key if abs(key - target) <= reach else _nearest(times, target) for key, target in near)
    return [times[0], *between, times[-1]][:count]


def _nearest(times: list[int], target: float) -> int:
    after = bisect.bisect_left(times, target)
    return min(times[max(0, after - 1) : after + 1], key=lambda time: abs(time - target))


def _time_of(item: "Packet[Any] | VideoFrame") -> int | None:
    return item.dts if item.pts is None else item.pts


def _picture_stream(container: InputContainer) -> VideoStream:
    return next(stream for stream in container.streams.video if stream.codec_context)


def _survey(data: bytes, where: str, wanted_pixels: int) -> tuple[bytes, _Survey]:
    with DECODING.reserved(len(data) + _PROBE_BYTES):
        file, *others = islice(whole_files(data), 2)
        if others:
            raise Unusable(_JOINED)
        survey = _read_header(file, where, _HD_PIXELS, wanted_pixels)
    if survey is None:  # some codecs tell their size only by decoding a frame
        with DECODING.reserved(LARGEST_JOB_BYTES):
            survey = _read_header(file, where, MAX_PIXELS, wanted_pixels)
    if survey is None:
        raise Unusable(f"its frames cannot be decoded, or have more than {MAX_PIXELS:,} pixels")
    return file, survey


def _read_header(file: bytes, where: str, probed_pixels: int, wanted_pixels: int) -> _Survey | None:
    with opened(file, "video", probed_pixels) as container:
        stream = _picture_stream(container)
        codec = stream.codec_context
        width, height = codec.width, codec.height
        if not 0 < width * height <= MAX_PIXELS or (codec.format is None and probed_pixels < MAX_PIXELS):
            return None
        times, keyframes = _index(container, stream, where)
        pixels = max(_HD_PIXELS, (width + _ALIGNMENT) * (height + _ALIGNMENT))
        bits = codec.format.padded_bits_per_pixel if codec.format else _DEEPEST_PIXEL_BITS
        decoder = pixels * bits // 8 * min(len(times) + 1, _FRAMES_HELD.get(codec.name, _FEW_FRAMES_HELD))
        if decoder > LARGEST_JOB_BYTES:
            raise Unusable(f"decoding its {width} x {height} frames could take {decoder >> 20:,} MiB. Send it smaller")
        shown = pixels // reduction((width, height), wanted_pixels) ** 2
        return _Survey(times, keyframes, Fraction(stream.time_base or 0), pixels, decoder + _CONVERTING_BYTES * shown)


def _index(container: InputContainer, stream: VideoStream, where: str) -> tuple[list[int], list[int]]:
    """The times of all frames and of the keyframes. Headers often lack a length, so this reads the packets."""
    times, keyframes = list[int](), list[int]()
    for packet in container.demux(stream):
        check_time(where)
        if packet.is_corrupt:
            raise Unusable(_DAMAGED)
        if packet.size and (time := _time_of(packet)) is not None and not packet.is_discard:
            times.append(time)
            if len(times) > _MAX_FRAMES:
                raise Unusable(f"the video has more than {_MAX_FRAMES:,} frames")
            # A GIF's frames are drawn over one another, whatever their flags say.
            if packet.is_keyframe and container.format.name != "gif":
                # Time that starts again, in a format that has no header to show it.
                if keyframes and time <= keyframes[-1] and time < times[-2]:
                    raise Unusable(_JOINED)
                keyframes.append(time)
    if not times:
        raise Unusable("the video has no frames")
    return sorted(times), sorted(keyframes)


def _frames_at(container: InputContainer, wanted: list[int], survey: _Survey, where: str) -> Iterator[VideoFrame]:
    stream, keyframes = _picture_stream(container), survey.keyframes
    stream.codec_context.options = {"max_pixels": str(survey.max_pixels)}
    pending, frame, keyframes_passed, skipped = deque(wanted), None, 0, False
    for packet in container.demux(stream):
        check_time(where)
        if packet.is_keyframe and (time := _time_of(packet)) is not None:
            keyframes_passed = bisect.bisect_right(keyframes, time)
        if packet.size and keyframes_passed < bisect.bisect_right(keyframes, pending[0]):
            skipped = True
            continue
        if skipped:
            stream.codec_context.flush_buffers()
            skipped = False
        for frame in stream.decode(packet):
            # An MPEG file that is cut between two of its packs shows it only by a last frame that is not all there.
            if frame.is_corrupt and len(pending) == 1 and keyframes_passed == len(keyframes):
                raise Unusable(_DAMAGED)
            while pending and (_time_of(frame) is None or pending[0] <= (_time_of(frame) or 0)):
                pending.popleft()
                yield frame
        if not pending:
            return
    if frame is None:
        raise Unusable("none of the video's frames can be decoded")
    yield from [frame] * len(pending)


def _as_shown(frame: VideoFrame, stretch: float, wanted_pixels: int) -> Image.Image:
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    factor = reduction((frame.width, frame.height), wanted_pixels)
    width, height = frame.width // factor, frame.height // factor
    image = Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24", width=width, height=height))
    image = shrunk_rgb(image) if has_alpha else image
    if stretch != 1 and 0.25 <= stretch <= 4:
        image = image.resize((max(1, round(image.width * stretch)), image.height))
    return image.rotate(frame.rotation, expand=True)
