"""Qwen3-VL's prompt is Qwen2-VL's, but each pair of a video's frames stands alone, after its time in words."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.prompt import MediaInput, Prompt
from manymodal.core.request import Chat
from manymodal.families.base import FamilyOptions
from manymodal.families.qwen2_5_vl.grounding import read_boxes_and_points
from manymodal.families.qwen2_vl.family import BOX_SCALE, Qwen2VlFamily
from manymodal.families.qwen2_vl.positions import by_part
from manymodal.families.qwen3_vl.decoder import Qwen3Vl
from manymodal.families.qwen3_vl.encoder import Qwen3VlEncoder, deepstack_sources
from manymodal.layers.llama import Llama
from manymodal.parsing.grounding import Size
from manymodal.prompting.placeholders import Filling, Piece

_START, _END = "<|vision_start|>", "<|vision_end|>"


def _least_video_pixels(checkpoint: Checkpoint) -> int | None:
    """In all its frames together. Loading transformers' video processor would need torchvision."""
    stated = checkpoint.read_json("processor_config.json").get("video_processor")
    stated = stated or checkpoint.read_json("video_preprocessor_config.json")
    return (stated.get("size") or {}).get("shortest_edge")


class Qwen3VlFamily(Qwen2VlFamily):
    decoder_class = Qwen3Vl
    encoder_class = Qwen3VlEncoder

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        if not self.options.min_pixels:
            self._sizer = replace(self._sizer, least_in_list=_least_video_pixels(checkpoint))

    def with_media(self, chat: Chat, rendered: str) -> Prompt:
        prompt = super().with_media(chat, rendered)
        if not (videos := [spans for spans in by_part(prompt) if self._is_video(prompt, spans[0])]):
            return prompt
        # The times go into the text, where they can share a token with what comes before them.
        pad = self.tokenizer.added[self.config.video_token_id].content
        framed = _START + pad + _END
        stamped = ("".join(f"<{span.payload.time:.1f} seconds>{framed}" for span in spans) for spans in videos)
        rendered = re.sub(f"{re.escape(framed)}|{re.escape(pad)}", lambda _: next(stamped), rendered)
        apart = (Filling(span.key, [Piece(span.length, span.payload)]) for span in prompt.media)
        return replace(self._filled(chat, rendered, apart), picture_size=prompt.picture_size)

    def read_grounding(self, text: str, picture_size: Size, prompt: Prompt) -> Mapping[str, Any] | None:
        return read_boxes_and_points(text, BOX_SCALE, picture_size)

    def own_architecture(self) -> Llama:
        decoder = super().own_architecture()
        decoder.deepstack_layers = len(deepstack_sources(self.config.vision_config))
        return decoder

    def vllm_media(self, prompt: Prompt) -> list[MediaInput]:
        """A pair of frames is encoded and placed just as a picture is, and as one it needs no times from vLLM."""
        return [self.media_input([span], is_video=False) for span in prompt.media]
