"""Prompts that the processor makes as a whole, for a model that only the reference engine runs."""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from manymodal.core.errors import InvalidRequest
from manymodal.core.prompt import MediaSpan, Prompt
from manymodal.families.multimodal.processor import Medium, Processor, by_token
from manymodal.prompting.control_tokens import ControlTokens


def with_slots(processor: Processor, text: str, media: Sequence[Medium]) -> str:
    return "".join(processor.slot(medium.kind) for medium in media) + text


def process_bare(processor: Processor, text: str, media: Sequence[Medium]) -> dict[str, Any]:
    """With no chat template, some processors add the placeholders themselves, and others expect them in the text."""
    with contextlib.suppress(InvalidRequest):
        inputs, slot = processor(text, media), processor.slot(media[0].kind)
        if not slot or processor.own.tokenizer.convert_tokens_to_ids(slot) in inputs["input_ids"]:
            return inputs
    return processor(with_slots(processor, text, media), media)


class WholePrompts:
    def __init__(self, processor: Processor, controls: ControlTokens) -> None:
        self._processor, self._controls = processor, controls
        # The processor tokenizes for itself. Each escape comes out of it as one id, to be replaced afterwards.
        escapes, tokenizer = controls.escapes, processor.own.tokenizer
        tokenizer.add_tokens([transformers.AddedToken(escape, normalized=False) for escape in escapes.values()])
        self._typed = {tokenizer.convert_tokens_to_ids(escape): spelling for spelling, escape in escapes.items()}

    def build(self, text: str, media: Sequence[Medium], *, is_bare: bool) -> Prompt:
        inputs = process_bare(self._processor, text, media) if is_bare else self._processor(text, media)
        inputs = self._restore_typed_text(inputs)
        ids = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        key = hashlib.sha256(b"".join(medium.key for medium in media)).digest()
        return Prompt(ids, [MediaSpan(0, len(ids), key, inputs)] if inputs else [])

    def reference_inputs(self, prompt: Prompt) -> Mapping[str, Any]:
        return prompt.media[0].payload if prompt.media else {}

    def _restore_typed_text(self, inputs: dict[str, Any]) -> dict[str, Any]:
        ids = inputs["input_ids"][0].tolist()
        if self._typed.keys().isdisjoint(ids):
            return inputs
        as_text = self._controls.encode_as_text
        runs = [as_text(self._typed[token]) if token in self._typed else [token] for token in ids]
        lengths = torch.tensor([len(run) for run in runs])
        widened = {name: x.repeat_interleave(lengths, dim=1) for name, x in by_token(inputs).items()}
        return inputs | widened | {"input_ids": torch.tensor([[token for run in runs for token in run]])}
