"""Sizes pictures and video frames to whole tokens, within a budget."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import cast

import torch
from PIL import Image
from torch import Tensor

from manymodal.core.errors import ContextLengthExceeded, InvalidRequest
from manymodal.core.request import ImagePart, VideoPart
from manymodal.media.images import decode_image, decoded_image, pixels_of
from manymodal.media.loader import MediaLoader, Prepared
from manymodal.media.video import sample_frames
from manymodal.parsing.grounding import Size

_LOW_DETAIL_PIXELS = 512 * 512
# As Qwen's own tools sample a file.
_FPS, _FEWEST_FRAMES, _MOST_FRAMES = 2.0, 4, 768
_FEWEST_FRAME_TOKENS, _MOST_FRAME_TOKENS = 128, 768


@dataclass(frozen=True)
class Bounds:
    least: int
    most: int


@dataclass(frozen=True)
class FrameSizer:
    media: MediaLoader
    token_side: int  # in pixels
    frames_per_token: int
    default: Bounds
    operators_cap: int | None
    context_length: int

    def picture(self, part: ImagePart) -> Prepared[Size]:
        """One tensor, [1, 3, height, width]."""
        bounds = self._bounds(part, self.default)

        def prepare(data: bytes) -> tuple[list[Tensor], Size]:
            with decoded_image(data, part.where, bounds.most) as (image, size):
                return [_resized(image, self._size(size, bounds, part.where))[None]], size

        return self.media.load([part.url], part.where, bounds, prepare)

    def video(self, part: VideoPart, budget: int) -> Prepared[None]:
        """A tensor for each pair of frames. A file is sampled to come to about `budget` tokens at most."""
        is_file, area = isinstance(part.source, str), self.token_side**2
        least = _FEWEST_FRAME_TOKENS * area if is_file else self.default.least
        bounds = self._bounds(part, Bounds(least, _MOST_FRAME_TOKENS * area))

        def count_for(seconds: float) -> int:
            most = min(_MOST_FRAMES, budget * area // max(bounds.least, area) * self.frames_per_token)
            wanted = max(_FEWEST_FRAMES, int(seconds * (part.fps or _FPS)))
            if part.fps and wanted > most:
                reason = f"{part.where}: at {part.fps:g} fps the video has {wanted} frames, but only {most} fit."
                raise InvalidRequest(reason, part.where)
            return max(1, min(wanted, most) // self.frames_per_token) * self.frames_per_token

        def prepare(*files: bytes) -> tuple[list[Tensor], None]:
            listed = ((decode_image(data, part.where, bounds.most), len(files)) for data in files)
            shared = budget if is_file and not part.sizing.max_pixels else None
            with closing(sample_frames(files[0], part.where, count_for, bounds.most) if is_file else listed) as frames:
                return self._in_pairs(frames, bounds, shared, part.where), None

        urls = [cast(str, part.source)] if is_file else part.source
        return self.media.load(urls, part.where, (is_file, bounds, part.sizing, part.fps, budget), prepare)

    def _in_pairs(
        self, frames: Iterable[tuple[Image.Image, int]], bounds: Bounds, budget: int | None, where: str
    ) -> list[Tensor]:
        pixels, size = [], None
        for image, count in frames:
            if size is None:
                pairs = -(-count // self.frames_per_token)
                share = budget * self.token_side**2 // pairs if budget else bounds.most
                most = max(bounds.least, min(bounds.most, share))
                size = self._size(image.size, replace(bounds, most=most), where, pairs)
            pixels.append(_resized(image, size))
        pixels += pixels[-1:] * (-len(pixels) % self.frames_per_token)
        return list(torch.stack(pixels).split(self.frames_per_token))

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


def _resized(image: Image.Image, size: Size) -> Tensor:
    return pixels_of(image.resize(size, Image.Resampling.BICUBIC))
