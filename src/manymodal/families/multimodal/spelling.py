"""Has the processor spell out one picture or clip at a time, and puts those spellings in a prompt's text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.families.multimodal.processor import Medium, Processor
from manymodal.layers.transformers_model import CannotHonour
from manymodal.prompting.control_tokens import ControlTokens
from manymodal.prompting.placeholders import NO_PLACE
from manymodal.tokenizing.tokenizer import Tokenizer

_OFFSETS = "text_replacement_offsets"


class Item(NamedTuple):
    medium: Medium
    companion: Medium | None = None  # is processed after it, and then ignored

    @property
    def key(self) -> bytes:
        return self.medium.key + bytes([self.companion is not None])


class Processed(NamedTuple):
    spelling: str
    inputs: Mapping[str, Any]
    ids: list[int]  # the item's own, with which those of `inputs` begin


@dataclass(frozen=True)
class Speller:
    processor: Processor
    tokenizer: Tokenizer
    controls: ControlTokens
    kinds: Sequence[str]
    is_framed: bool = True  # the processor has its tokenizer add special tokens
    # By kind, where one among several is treated otherwise than one alone, as LLaVA-OneVision's pictures are.
    companions: Mapping[str, Medium] = field(default_factory=dict)
    only_one: tuple[str, ...] = ()  # the kinds of which the processor refuses several

    def items(self, media: Sequence[Medium]) -> list[Item]:
        kinds = [medium.kind for medium in media]
        if kind := next((kind for kind in self.only_one if kinds.count(kind) > 1), None):
            raise Unsupported(f"This model takes only one {kind} part in a conversation.", "messages")
        return [Item(one, self.companions.get(one.kind) if kinds.count(one.kind) > 1 else None) for one in media]

    def process(self, item: Item) -> Processed:
        media = [medium for medium in item if medium]
        text = self.processor.slot(item.medium.kind) * len(media)
        inputs = self.processor(text, media, add_special_tokens=False, return_text_replacement_offsets=True)
        if not (offsets := inputs.pop(_OFFSETS, [[]])[0]):
            raise CannotHonour("a processor that does not say what it writes in a placeholder's place")
        spelling, ids = offsets[0]["replacement"], inputs["input_ids"][0].tolist()
        return Processed(spelling, inputs, ids[: len(self.tokenizer.encode(spelling))] if item.companion else ids)

    def slots_in(self, rendered: str, items: Sequence[Item]) -> tuple[list[str], list[Item]]:
        """The text around the slots, and the item for each. A template may put one kind before the other."""
        kind_of = {self.processor.slot(kind): kind for kind in self.kinds}
        pieces = re.split(f"({'|'.join(map(re.escape, kind_of))})", rendered)
        kinds = [kind_of[slot] for slot in pieces[1::2]]
        if sorted(kinds) != sorted(item.medium.kind for item in items):
            raise InvalidRequest(NO_PLACE, "messages")
        waiting = {kind: [item for item in items if item.medium.kind == kind] for kind in self.kinds}
        return pieces[::2], [waiting[kind].pop(0) for kind in kinds]

    def encode(self, around: Sequence[str], spellings: Iterable[str]) -> list[int]:
        """They are joined as text, since a spelling may start or end with text that merges with its neighbour."""
        text = around[0] + "".join(spelling + after for spelling, after in zip(spellings, around[1:], strict=True))
        is_framed = self.is_framed and self.processor.adds_special_tokens_to(text)
        before, after = self.tokenizer.frame if is_framed else ([], [])
        return [*before, *self.controls.encode(text), *after]
