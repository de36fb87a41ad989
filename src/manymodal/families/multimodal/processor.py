"""Hands pictures and clips to a model's own processor."""

import hashlib
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from manymodal.core.errors import InvalidRequest
from manymodal.core.request import AudioPart, ImagePart, MediaPart
from manymodal.media.allowance import DECODING
from manymodal.media.audio import decode_audio
from manymodal.media.images import Picture
from manymodal.media.loader import MediaLoader

_MOST_ASPECT_RATIO = 200
_LOW_DETAIL_SIZE = (512, 512)
_WANTED_PIXELS = 2048 * 2048  # few processors keep more
_ALL_PIXELS = 1 << 26  # of the pictures that the processor is given together
_TAIL_SECONDS = 0.1


@dataclass(frozen=True)
class Medium:
    """A picture's or a clip's file."""

    kind: str
    data: bytes = field(repr=False)
    where: str = "messages"
    low_detail: bool = False

    @classmethod
    def of(cls, part: MediaPart, loader: MediaLoader) -> "Medium":
        assert isinstance(part, ImagePart | AudioPart)
        low_detail = isinstance(part, ImagePart) and part.sizing.low_detail
        return cls(part.kind, loader.fetch(part.url, part.where), part.where, low_detail)

    @cached_property
    def key(self) -> bytes:
        return hashlib.sha256(self.data).digest() + f"{self.kind} {self.low_detail:d}".encode()


def _fitted(picture: Picture, medium: Medium, most_pixels: int) -> Image.Image:
    image, size = picture.decode()
    if max(size) > _MOST_ASPECT_RATIO * min(size):  # processors enlarge by the short side
        reason = f"{medium.where}: one side of the image may be at most {_MOST_ASPECT_RATIO} times the other."
        raise InvalidRequest(reason, medium.where)
    if medium.low_detail:
        image.thumbnail(_LOW_DETAIL_SIZE)
    elif (scale := math.sqrt(most_pixels / math.prod(image.size))) < 1:
        image.thumbnail((image.width * scale, image.height * scale))
    # Processors would take so few rows for the channels.
    return image.resize((2 * image.width, 2 * image.height)) if image.height in (1, 3) else image


def by_token(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those that have a value for each token, such as its type."""
    shape, of_media = inputs["input_ids"].shape, ("pixel", "image", "input_features", "audio")
    return {
        name: x
        for name, x in inputs.items()
        if isinstance(x, Tensor) and x.shape[:2] == shape and not name.startswith(of_media)
    }


class Processor:
    def __init__(self, own: Any) -> None:
        self.own = own
        self._lock = threading.Lock()

    @property
    def sampling_rate(self) -> int:
        return self.own._audio_processor.sampling_rate

    def slot(self, kind: str) -> str:
        """What a template writes for one picture or clip, if the processor says."""
        return str(getattr(self.own, f"{kind}_token", None) or "")

    def adds_special_tokens_to(self, text: str) -> bool:
        bos = self.own.tokenizer.bos_token
        return not (bos and text.startswith(bos))

    def __call__(self, text: str, media: Sequence[Medium] = (), **options: Any) -> dict[str, Any]:
        if not self.adds_special_tokens_to(text):
            options["add_special_tokens"] = False
        seen, heard = ([medium for medium in media if medium.kind == kind] for kind in ("image", "audio"))
        if clips := [decode_audio(medium.data, medium.where, self.sampling_rate) for medium in heard]:
            options |= {"audio": clips, "sampling_rate": self.sampling_rate}
        pictures = [
            Picture(medium.data, medium.where, math.prod(_LOW_DETAIL_SIZE) if medium.low_detail else _WANTED_PIXELS)
            for medium in seen
        ]
        with DECODING.reserved(sum(picture.memory for picture in pictures)):
            if pictures:
                is_crowded = sum(picture.pixels for picture in pictures) > _ALL_PIXELS
                share = _ALL_PIXELS // len(pictures) if is_crowded else _ALL_PIXELS
                images = [_fitted(picture, medium, share) for picture, medium in zip(pictures, seen, strict=True)]
                options["images"] = [images] if images[1:] else images  # those that take only one refuse lists of lists
            inputs = self._run(text, options, media[0].where if len(media) == 1 else "messages")
            for medium, clip in zip(heard, clips, strict=True):
                self._refuse_if_cut(medium, clip, text, options, inputs)
        return inputs

    def _run(self, text: str, options: Mapping[str, Any], where: str) -> dict[str, Any]:
        try:
            with self._lock:
                return dict(self.own(text=[text], return_tensors="pt", **options))
        except (ValueError, IndexError, StopIteration, ZeroDivisionError) as error:
            raise InvalidRequest(f"{where}: the model's processor refused it: {str(error)[:300]}", where) from error

    def _refuse_if_cut(
        self, medium: Medium, clip: Any, text: str, options: Mapping[str, Any], inputs: Mapping[str, Any]
    ) -> None:
        """Processors drop what a model cannot hear of a long clip. If so, another ending makes no difference."""
        altered, tail = clip.copy(), round(_TAIL_SECONDS * self.sampling_rate)
        altered[-tail:] += np.random.default_rng(0).uniform(-0.5, 0.5, tail)[: len(clip)]
        clips = [altered if other is clip else other for other in options["audio"]]
        again = self._run(text, {**options, "audio": clips}, medium.where)
        if all(x.equal(again[name]) for name, x in inputs.items() if isinstance(x, Tensor)):
            seconds = len(clip) / self.sampling_rate
            advice = "too short for this model" if len(clip) <= tail else "more than this model hears. Send it in parts"
            raise InvalidRequest(f"{medium.where}: a clip of {seconds:.3g} s is {advice}.", medium.where)
