"""Tries a processor on made-up media, to see whether a prompt can be built from each picture or clip by itself."""

import io
import wave
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from manymodal.core.errors import InvalidRequest
from manymodal.families.multimodal.processor import Medium, Processor
from manymodal.families.multimodal.spelling import Speller
from manymodal.layers.transformers_media.probe import Alone, Sample
from manymodal.layers.transformers_model import CannotHonour

TEXT = "What is this?"

# Gives the text with a slot for each of the media, and the processor's own inputs for that.
Ask = Callable[[Sequence[Medium]], tuple[str, Mapping[str, Any]]]


def picture(width: int, height: int) -> Medium:
    pixels = np.random.default_rng(width).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).resize((width, height)).save(file := io.BytesIO(), "BMP")
    return Medium("image", file.getvalue())


def clip(seconds: float, rate: int, seed: int = 0) -> Medium:
    count = round(seconds * rate)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, count, "NONE", ""))
        writer.writeframes(np.random.default_rng(seed).integers(-9000, 9000, count, np.int16).tobytes())
    return Medium("audio", file.getvalue())


def largest(processor: Processor, kind: str) -> Medium:
    return picture(2048, 2048) if kind == "image" else clip(30, processor.sampling_rate)


def _pair(processor: Processor, kind: str) -> list[Medium]:
    if kind == "image":
        return [picture(400, 200), picture(120, 120)]
    # Equally long, since some towers hear the padding of a shorter clip in a batch, which is no part of the model.
    return [clip(1.3, processor.sampling_rate, seed) for seed in (0, 1)]


def _sample(speller: Speller, media: Sequence[Medium], rendered: str, together: Mapping[str, Any]) -> Sample | None:
    """None unless the speller's tokens are the processor's."""
    around, items = speller.slots_in(rendered, speller.items(media))
    each = [speller.process(item) for item in items]
    if speller.encode(around, (one.spelling for one in each)) != together["input_ids"][0].tolist():
        return None
    return Sample(together, [Alone(one.inputs, len(one.ids)) for one in each])


def _fitted_to(speller: Speller, kind: str, ask: Ask) -> tuple[Speller, Sample]:
    if not speller.processor.slot(kind):
        raise CannotHonour("media that does not take the place of tokens")
    pair = _pair(speller.processor, kind)
    asked = ask(pair[:1])
    if not (single := _sample(speller, pair[:1], *asked)) and kind == speller.kinds[0]:
        single = _sample(speller := replace(speller, is_framed=False), pair[:1], *asked)
    if not single:
        raise CannotHonour("a processor that does more to a prompt than widen its placeholders")
    try:
        asked = ask(pair)
    except InvalidRequest:
        return replace(speller, only_one=(*speller.only_one, kind)), single
    for candidate in (speller, replace(speller, companions={**speller.companions, kind: pair[1]})):
        if sample := _sample(candidate, pair, *asked):
            return candidate, sample
    raise CannotHonour("a processor whose tokens for media depend on the rest of the prompt")


def try_processor(speller: Speller, ask: Ask) -> tuple[Speller, dict[str, Sample]]:
    """The speller, changed as it must be to agree with the processor, and a sample of each kind."""
    samples = {}
    for kind in speller.kinds:
        speller, samples[kind] = _fitted_to(speller, kind, ask)
    return speller, samples
