"""Sizes pictures and video frames to whole tokens, within a budget."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from PIL import Image
from torch import Tensor

from manymodal.core.errors import ContextLengthExceeded, InvalidRequest
from manymodal.core.request import ImagePart, VideoPart
from manymodal.media.images import decode_image, decoded_image, pixels_of
from manymodal.media.loader import MediaLoader, Prepared
from manymodal.media.video import Timeline, sample_frames
from manymodal.parsing.grounding import Size

_LOW_DETAIL_PIXELS = 512 * 512
# As Qwen's own tools sample a file.
_FPS, _FEWEST_FRAMES, _MOST_FRAMES = 2.0, 4, 768
_FEWEST_FRAME_TOKENS, _MOST_FRAME_TOKENS = 128, 768
_MOST_SECONDS = 1_000_000  # positions that follow the clock must stay exact in float32


@dataclass(frozen=True)
class Bounds:
    least: int
    most: int


class Frames(NamedTuple):
    """What one run of the encoder takes: a picture, or a pair of a video's frames."""

    pixels: Tensor  # [frames, 3, height, width]
    time: float = 0.0  # of the pair's middle, in seconds
    interval: float = 0.0  # from one pair to the next, on average

    @property
    def size(self) -> Size:
        return self.pixels.shape[3], self.pixels.shape[2]


@dataclass(frozen=True)
class FrameSizer:
    media: MediaLoader
    token_side: int  # in pixels
    frames_per_token: int
    default: Bounds
    operators_cap: int | None
    context_length: int
    resample: int
    least_in_list: int | None = None  # pixels in all of a list's frames, in place of a picture's least in each

    def picture(self, part: ImagePart) -> Prepared[Size]:
        """One tensor, [1, 3, height, width]."""
        bounds = self._bounds(part, self.default)

        def prepare(data: bytes) -> tuple[list[Tensor], Size]:
            with decoded_image(data, part.where, bounds.most) as (image, size):
                return [self._resized(image, self._size(size, bounds, part.where))[None]], size

        return self.media.load([part.url], part.where, bounds, prepare)

    def video(self, part: VideoPart, budget: int) -> tuple[bytes, list[Frames]]:
        """Its key and its pairs of frames. A file is sampled to come to about `budget` tokens at most."""
        is_file, area, pair = isinstance(part.source, str), self.token_side**2, self.frames_per_token
        least = _FEWEST_FRAME_TOKENS * area if is_file else self.default.least
        if self.least_in_list and not is_file:
            least = self.least_in_list // (-(-len(part.source) // pair) * pair)
        bounds = self._bounds(part, Bounds(least, _MOST_FRAME_TOKENS * area))

        def count_for(seconds: float) -> int:
            most = min(_MOST_FRAMES, budget * area // max(bounds.least, area) * pair)
            wanted = max(_FEWEST_FRAMES, int(seconds * (part.fps or _FPS)))
            if part.fps and wanted > most:
                reason = f"{part.where}: at {part.fps:g} fps the video has {wanted} frames, but only {most} fit."
                raise InvalidRequest(reason, part.where)
            return max(1, min(wanted, most) // pair) * pair

        def prepare(*files: bytes) -> tuple[list[Tensor], Timeline]:
            fps = part.fps or _FPS
            evenly = Timeline([index / fps for index in range(len(files))], len(files) / fps)
            listed = ((decode_image(data, part.where, bounds.most), evenly) for data in files)
            shared = budget if is_file and not part.sizing.max_pixels else None
            with closing(sample_frames(files[0], part.where, count_for, bounds.most) if is_file else listed) as frames:
                return self._in_pairs(frames, bounds, shared, part.where)

        urls = [cast(str, part.source)] if is_file else part.source
        # A list's frames do not depend on the budget, which changes when a later turn brings another video.
        options = is_file, bounds, part.sizing, part.fps, is_file and budget
        prepared = self.media.load(urls, part.where, options, prepare)
        times, seconds = prepared.facts
        if seconds > _MOST_SECONDS:
            reason = f"{part.where}: the frames span {seconds:.3g} seconds, and the limit is {_MOST_SECONDS:,}."
            raise InvalidRequest(reason, part.where)
        middles = [(times[first] + times[first : first + pair][-1]) / 2 for first in range(0, len(times), pair)]
        interval = pair * seconds / len(times)
        return prepared.key, [Frames(*timed, interval) for timed in zip(prepared.tensors, middles, strict=True)]

    def _in_pairs(
        self, frames: Iterable[tuple[Image.Image, Timeline]], bounds: Bounds, budget: int | None, where: str
    ) -> tuple[list[Tensor], Timeline]:
        pixels, size = [], None
        for image, timeline in frames:
            if size is None:
                pairs = -(-len(timeline.times) // self.frames_per_token)
                share = budget * self.token_side**2 // pairs if budget else bounds.most
                most = max(bounds.least, min(bounds.most, share))
                size = self._size(image.size, replace(bounds, most=most), where, pairs)
            pixels.append(self._resized(image, size))
        pixels += pixels[-1:] * (-len(pixels) % self.frames_per_token)
        return list(torch.stack(pixels).split(self.frames_per_token)), timeline

    def _bounds(self, part: ImagePart | VideoPart, default: Bounds) -> Bounds:
        asked, cap = part.sizing, self.operators_cap
        for name in ("min_pixels", "max_pixels"):
            if cap and (getattr(asked, name) or 0) > cap:
                raise InvalidRequest(f"{name} is above this server's limit of {cap}.", name)
        most = asked.max_pixels or max(min(default.most, cap or default.most), asked.min_pixels or 0)
        most = min(most, _LOW_DETAIL_PIXELS) if asked.low_detail else most
        if most < self.token_side**2:
            raise InvalidRequest(f"max_pixels must be at least {self.token_side**2}, which is one token.", "max_pixels")
        if (asked.min_pixels or 0) > most:
            raise InvalidRequest(f"min_pixels is above the largest size allowed, {most} pixels.", "min_pixels")
        return Bounds(asked.min_pixels or min(default.least, most), most)

    def _size(self, sent: Size, bounds: Bounds, where: str, copies: int = 1) -> Size:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize  # a slow import

        try:
            height, width = smart_resize(sent[1], sent[0], self.token_side, bounds.least, bounds.most)
        except ValueError:
            reason = f"{where}: {sent[0]} x {sent[1]} is too thin; one side may be 200 times the other."
            raise InvalidRequest(reason, where) from None
        # Refused here, before the resizing that would fill memory.
        if (tokens := copies * width * height // self.token_side**2) > self.context_length:
            raise ContextLengthExceeded(self.context_length, tokens, "messages", exact=False)
        return width, height

    def _resized(self, image: Image.Image, size: Size) -> Tensor:
        return pixels_of(image.resize(size, self.resample))
