"""Evenly spread frames from a video file, without decoding the stretches between them."""

import bisect
from collections.abc import Callable, Iterator

import numpy as np
from av import VideoFrame
from av.container import InputContainer
from PIL import Image

from manymodal.media.containers import DECODER_OPTIONS, Deadline, Unusable, opened
from manymodal.media.images import MAX_PIXELS


def sample_frames(data: bytes, where: str, choose_count: Callable[[float], int]) -> Iterator[tuple[Image.Image, int]]:
    """Yield each frame, upright, with how many there will be. `choose_count` is given the length in seconds."""
    deadline = Deadline()
    with opened(data, where, "video") as container:
        times, keyframes, seconds = _index(container, deadline)
    count = min(choose_count(seconds), len(times))
    wanted = [times[index] for index in np.linspace(0, len(times) - 1, count).round().astype(int)]
    with opened(data, where, "video") as container:
        for frame in _frames_at(container, wanted, keyframes, deadline):
            image = Image.fromarray(frame.to_ndarray(format="rgb24"))
            yield image.rotate(frame.rotation, expand=True), count


def _index(container: InputContainer, deadline: Deadline) -> tuple[list[int], list[int], float]:
    """From the packets, since headers often lack a length or a frame count."""
    stream = container.streams.video[0]
    if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
        raise Unusable(f"its frames have more than {MAX_PIXELS:,} pixels")
    times, keyframes = [], []
    for packet in container.demux(stream):
        deadline.check()
        if packet.is_corrupt:
            raise Unusable("the video is damaged or cut short")
        time = packet.dts if packet.pts is None else packet.pts
        if packet.size and time is not None and not packet.is_discard:
            times.append(time)
            if packet.is_keyframe:
                keyframes.append(time)
    if not times or not stream.time_base:
        raise Unusable("the video has no frames")
    times.sort()
    span = float((times[-1] - times[0]) * stream.time_base)
    return times, sorted(keyframes), span * len(times) / max(1, len(times) - 1)


def _frames_at(
    container: InputContainer, wanted: list[int], keyframes: list[int], deadline: Deadline
) -> Iterator[VideoFrame]:
    stream = container.streams.video[0]
    stream.codec_context.options = dict(DECODER_OPTIONS)
    frames, frame, reached = container.decode(stream), None, None
    for time in wanted:
        # Seeking goes by decode time in some containers, so it aims a keyframe early.
        earlier = bisect.bisect_right(keyframes, time) - 2
        if reached is not None and earlier >= 0 and keyframes[earlier] > reached:
            container.seek(keyframes[earlier], stream=stream)
            frames = container.decode(stream)
        while (reached is None or reached < time) and (following := next(frames, None)) is not None:
            deadline.check()
            frame, reached = following, following.dts if following.pts is None else following.pts
        if frame is None:
            raise Unusable("none of the video's frames can be decoded")
        yield frame
