"""Tries a processor on made-up media, to see whether a prompt can be built from each picture or clip by itself."""

import io
import wave
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from manymodal.families.multimodal.processor import Medium, Processor
from manymodal.families.multimodal.spelling import Processed, Speller
from manymodal.layers.transformers_media.probe import Alone, Sample
from manymodal.layers.transformers_model import CannotHonour

TEXT = "What is this?"

# Gives the text with a slot for each of the media, and the processor's own inputs for that.
Ask = Callable[[Sequence[Medium]], tuple[str, Mapping[str, Any]]]


def picture(width: int, height: int) -> Medium:
    pixels = np.random.default_rng(width).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).resize((width, height)).save(file := io.BytesIO(), "BMP")
    return Medium("image", file.getvalue())


def clip(seconds: float, rate: int) -> Medium:
    count = round(seconds * rate)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, count, "NONE", ""))
        writer.writeframes(np.random.default_rng(count).integers(-9000, 9000, count, np.int16).tobytes())
    return Medium("audio", file.getvalue())


def largest(processor: Processor, kind: str) -> Medium:
    return picture(2048, 2048) if kind == "image" else clip(30, processor.sampling_rate)


def _pair(processor: Processor, kind: str) -> list[Medium]:
    if kind == "image":
        return [picture(420, 230), picture(120, 170)]
    return [clip(seconds, processor.sampling_rate) for seconds in (1.3, 0.7)]


def _spelled_alike(
    speller: Speller, media: Sequence[Medium], rendered: str, inputs: Mapping[str, Any]
) -> list[Processed] | None:
    around, items = speller.slots_in(rendered, speller.items(media))
    each = [speller.process(item) for item in items]
    return each if speller.encode(around, (one.spelling for one in each)) == inputs["input_ids"][0].tolist() else None


def try_processor(speller: Speller, ask: Ask) -> tuple[Speller, dict[str, Sample]]:
    """The speller, with any companions that it needs to agree with the processor, and a sample of each kind."""
    samples = {}
    for kind in speller.kinds:
        media = _pair(speller.processor, kind)
        if not speller.processor.slot(kind) or not _spelled_alike(speller, media[:1], *ask(media[:1])):
            raise CannotHonour("a processor that does more to a prompt than widen its placeholders")
        rendered, together = ask(media)
        if not (each := _spelled_alike(speller, media, rendered, together)):
            speller = replace(speller, companions={**speller.companions, kind: media[1]})
            if not (each := _spelled_alike(speller, media, rendered, together)):
                raise CannotHonour("a processor whose tokens for media depend on the rest of the prompt")
        samples[kind] = Sample(together, [Alone(one.inputs, len(one.ids)) for one in each])
    return speller, samples
