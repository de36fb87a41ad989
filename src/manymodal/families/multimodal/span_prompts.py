"""Prompts in which each picture or clip is a span of its own, which is processed and encoded only once."""

import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from manymodal.core.errors import ContextLengthExceeded, InvalidRequest
from manymodal.core.prompt import MediaSpan, Prompt
from manymodal.families.multimodal.processor import Medium, by_token
from manymodal.families.multimodal.spelling import Item, Processed, Speller
from manymodal.families.multimodal.whole_prompts import with_slots
from manymodal.layers.model import MediaEncoder
from manymodal.layers.transformers_media.probe import MediaFindings
from manymodal.layers.transformers_media.tower import Tower
from manymodal.prompting.placeholders import NO_PLACE

_REMEMBERED_TOKENS = 1 << 20
_WAITING_BYTES = 256 << 20


class Layout(NamedTuple):
    """An item's tokens."""

    spelling: str
    ids: Sequence[int]
    spans: Sequence[range]


class Payload(NamedTuple):
    """It holds the file, so that whatever a cache has dropped can be made again."""

    item: Item
    span: int


def _size(processed: Processed) -> int:
    return sum(x.nbytes for x in processed.inputs.values() if isinstance(x, Tensor))


class SpanPrompts:
    def __init__(self, speller: Speller, findings: MediaFindings, context_length: Callable[[], int]) -> None:
        self._speller, self.findings, self._context_length = speller, findings, context_length
        self._layouts: LRUCache[bytes, Layout] = LRUCache(_REMEMBERED_TOKENS, lambda layout: len(layout.ids))
        self._waiting: LRUCache[bytes, Processed] = LRUCache(_WAITING_BYTES, _size)  # for the encoder
        self._lock = threading.Lock()

    def forget(self) -> None:
        with self._lock:
            self._layouts.clear()
            self._waiting.clear()

    def build(self, text: str, media: Sequence[Medium], *, is_bare: bool) -> Prompt:
        speller, limit = self._speller, self._context_length()
        rendered = with_slots(speller.processor, text, media) if is_bare else text
        around, items = speller.slots_in(rendered, speller.items(media)) if media else ([text], [])
        layouts = []
        for item in items:
            layouts.append(self._remembered_layout(item))
            if (tokens := sum(len(span) for layout in layouts for span in layout.spans)) > limit:
                raise ContextLengthExceeded(limit, tokens, "messages", exact=False)
        ids = speller.encode(around, (layout.spelling for layout in layouts))
        return Prompt(ids, self._spans_in(ids, items, layouts) if items else [])

    def layout(self, item: Item, processed: Processed | None = None) -> Layout:
        spelling, _, ids = processed or self._speller.process(item)
        runs = groupby(range(len(ids)), lambda index: ids[index] in self.findings.placeholders)
        spans = [range((run := [*indices])[0], run[-1] + 1) for is_placeholder, indices in runs if is_placeholder]
        if not spans:
            raise InvalidRequest(f"{item.medium.where}: it is too small for this model.", item.medium.where)
        # Text between a picture's rows or tiles belongs to its span, unless only the tiles' own tokens see each other.
        return Layout(spelling, ids, spans if self._is_bidirectional(item) else [range(spans[0][0], spans[-1].stop)])

    def encoder(self, tower: Tower) -> MediaEncoder:
        unfinished: dict[bytes, list[Tensor]] = {}  # the last item, if it has several spans

        def encode(payload: Payload) -> Tensor:
            item, span = payload
            spans = unfinished.pop(item.key, None) or self._encode(item, tower)
            unfinished.clear()
            if span + 1 < len(spans):
                unfinished[item.key] = spans
            return spans[span]

        return encode

    def reference_inputs(self, prompt: Prompt) -> Mapping[str, Any]:
        if not (media := [span.payload.item.medium for span in prompt.media if span.payload.span == 0]):
            return {}
        processor, placeholders = self._speller.processor, self.findings.placeholders
        inputs = processor(with_slots(processor, "", media), media)
        ids, types = inputs["input_ids"][0].tolist(), by_token(inputs)
        if [x for x in ids if x in placeholders] != [x for x in prompt.token_ids if x in placeholders]:
            raise InvalidRequest("The pictures are too large in all for this engine. Send them smaller.", "messages")
        for name, values in types.items():
            of_token = dict(zip(ids, values[0].tolist(), strict=True))
            inputs[name] = values.new_tensor([[of_token.get(token, 0) for token in prompt.token_ids]])
        return {name: x for name, x in inputs.items() if name not in ("input_ids", "attention_mask")}

    def _is_bidirectional(self, item: Item) -> bool:
        return item.medium.kind in self.findings.bidirectional_kinds

    def _remembered_layout(self, item: Item) -> Layout:
        with self._lock:
            if known := self._layouts.get(item.key):
                return known
        layout = self.layout(item, processed := self._speller.process(item))
        with self._lock:
            if len(layout.ids) <= _REMEMBERED_TOKENS:
                self._layouts[item.key] = layout
            if _size(processed) <= _WAITING_BYTES:
                self._waiting[item.key] = processed
        return layout

    def _spans_in(self, ids: list[int], items: Sequence[Item], layouts: Sequence[Layout]) -> list[MediaSpan]:
        spans, end, placeholders = [], 0, self.findings.placeholders
        for item, (_, own, extents) in zip(items, layouts, strict=True):
            for index, extent in enumerate(extents):
                start = next((at for at in range(end, len(ids)) if ids[at] in placeholders), end)
                if ids[start : (end := start + len(extent))] != own[extent.start : extent.stop]:
                    raise InvalidRequest(NO_PLACE, "messages")
                key, payload = item.key + index.to_bytes(2), Payload(item, index)
                spans.append(MediaSpan(start, len(extent), key, payload, self._is_bidirectional(item)))
        if not placeholders.isdisjoint(ids[end:]):
            raise InvalidRequest(NO_PLACE, "messages")
        return spans

    def _encode(self, item: Item, tower: Tower) -> list[Tensor]:
        with self._lock:
            waiting = self._waiting.pop(item.key, None)
        processed = waiting or self._speller.process(item)
        spans = [slice(span.start, span.stop) for span in self.layout(item, processed).spans]
        is_one_token = spans[-1].stop - spans[0].start == 1
        if is_one_token and not item.companion and item.medium.kind not in self._speller.only_one:
            # Mistral 3 squeezes a lone row's dimension away, and fails.
            processed = self._speller.process(item._replace(companion=item.medium))
        rows, is_filled = (x[: len(processed.ids)] for x in tower(processed.inputs))
        if sum(is_filled[span].sum() for span in spans) != is_filled.sum() or not torch.isfinite(rows).all():
            raise ValueError("the model treated this input otherwise than those that it was tried on when it loaded")
        return [rows[span].clone() for span in spans]
