"""Qwen2.5-VL's prompt is Qwen2-VL's, but a video's positions follow the clock, and coordinates are in pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from manymodal.core.prompt import MediaInput, MediaSpan, Prompt
from manymodal.families.qwen2_5_vl.encoder import Qwen25VlEncoder
from manymodal.families.qwen2_5_vl.grounding import read_boxes_and_points
from manymodal.families.qwen2_vl.family import Qwen2VlFamily
from manymodal.parsing.grounding import Size


class Qwen25VlFamily(Qwen2VlFamily):
    encoder_class = Qwen25VlEncoder

    def times(self, spans: Sequence[MediaSpan]) -> Sequence[int]:
        # In float32, so that they are rounded down where transformers' are.
        step = self.config.vision_config.tokens_per_second * torch.tensor(spans[0].payload.interval)
        return (torch.arange(len(spans)) * step).long().tolist()

    def media_input(self, spans: list[MediaSpan], is_video: bool) -> MediaInput:
        part = super().media_input(spans, is_video)
        timing = {"second_per_grid_ts": torch.tensor(spans[0].payload.interval)} if is_video else {}
        return replace(part, tensors={**part.tensors, **timing})

    def read_grounding(self, text: str, picture_size: Size, prompt: Prompt) -> Mapping[str, Any] | None:
        resized = [span.payload.size for span in prompt.media if not self._is_video(prompt, span)]
        return read_boxes_and_points(text, resized[-1], picture_size)

    def missing_encoder_feature(self) -> str | None:
        activation = self.config.vision_config.hidden_act
        return None if activation in ("silu", "swish") else f"the {activation} activation"
