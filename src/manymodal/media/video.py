"""Frames spread evenly in time over a video file, decoding as little as it can between them."""

import bisect
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from av import Packet, VideoFrame
from av.container import InputContainer
from PIL import Image

from manymodal.media.containers import DECODER_OPTIONS, Unusable, opened
from manymodal.media.images import MAX_PIXELS, to_rgb
from manymodal.media.time_limit import check_time

# With samples further apart than this, a nearby keyframe does as well and costs one frame's decoding.
_SPARSE_SECONDS = 2


def sample_frames(data: bytes, where: str, choose_count: Callable[[float], int]) -> Iterator[tuple[Image.Image, int]]:
    """Yield each frame as a player shows it, with how many there will be. `choose_count` is given the seconds."""
    with opened(data, where, "video") as container:
        times, keyframes = _index(container, where)
        tick = float(container.streams.video[0].time_base or 0)
    count = min(choose_count((times[-1] - times[0]) * tick * len(times) / max(1, len(times) - 1)), len(times))
    wanted = times
    if count < len(times):
        targets = np.linspace(times[0], times[-1], count).tolist()
        spacing = (times[-1] - times[0]) / max(1, count - 1)
        reach = spacing / 2 if spacing * tick > _SPARSE_SECONDS and keyframes else -1
        near = ((_nearest(keyframes or times, target), target) for target in targets[1:-1])
        between = sorted(key if abs(key - target) <= reach else _nearest(times, target) for key, target in near)
        wanted = [times[0], *between, times[-1]][:count]
    with opened(data, where, "video") as container:
        stretch = float(container.streams.video[0].sample_aspect_ratio or 1)
        for frame in _frames_at(container, wanted, keyframes, where):
            yield _as_shown(frame, stretch), count


def _nearest(times: list[int], target: float) -> int:
    after = bisect.bisect_left(times, target)
    return min(times[max(0, after - 1) : after + 1], key=lambda time: abs(time - target))


def _time_of(item: "Packet[Any] | VideoFrame") -> int | None:
    return item.dts if item.pts is None else item.pts


def _index(container: InputContainer, where: str) -> tuple[list[int], list[int]]:
    """The times of all frames and of the keyframes. Headers often lack a length, so this reads the packets."""
    stream = container.streams.video[0]
    if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
        raise Unusable(f"its frames have more than {MAX_PIXELS:,} pixels")
    times, keyframes = [], []
    for packet in container.demux(stream):
        check_time(where)
        if packet.is_corrupt:
            raise Unusable("the video is damaged or cut short")
        if packet.size and (time := _time_of(packet)) is not None and not packet.is_discard:
            times.append(time)
            # A GIF's frames are drawn over one another, whatever their flags say.
            if packet.is_keyframe and container.format.name != "gif":
                keyframes.append(time)
    if not times:
        raise Unusable("the video has no frames")
    return sorted(times), sorted(keyframes)


def _frames_at(container: InputContainer, wanted: list[int], keyframes: list[int], where: str) -> Iterator[VideoFrame]:
    stream = container.streams.video[0]
    stream.codec_context.options = dict(DECODER_OPTIONS)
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
            while pending and (_time_of(frame) is None or pending[0] <= (_time_of(frame) or 0)):
                pending.popleft()
                yield frame
        if not pending:
            return
    if frame is None:
        raise Unusable("none of the video's frames can be decoded")
    yield from [frame] * len(pending)


def _as_shown(frame: VideoFrame, stretch: float) -> Image.Image:
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    image = to_rgb(Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24")))
    if stretch != 1 and 0.25 <= stretch <= 4:
        image = image.resize((max(1, round(image.width * stretch)), image.height))
    return image.rotate(frame.rotation, expand=True)
