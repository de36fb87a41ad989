"""Qwen2.5-VL's prompt is Qwen2-VL's, but a video's positions follow the clock, and coordinates are in pixels."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

import torch

from manymodal.core.engine import Engine
from manymodal.core.events import Event
from manymodal.core.prompt import MediaInput, MediaSpan, Prompt
from manymodal.core.sampling import Sampling
from manymodal.families.qwen2_5_vl.encoder import Qwen25VlEncoder
from manymodal.families.qwen2_5_vl.grounding import read_boxes_and_points
from manymodal.families.qwen2_vl.family import Qwen2VlFamily
from manymodal.parsing.events import with_grounding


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

    def build_streaming_iter(self, engine: Engine, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[Event, None]:
        """Its coordinates are those of the picture as it was resized, which only the prompt knows."""
        events = super().build_streaming_iter(engine, replace(prompt, picture_size=None), sampling)
        pictures = [span for span in prompt.media if not self._is_video(prompt, span)]
        if not (pictures and (sent := prompt.picture_size)):
            return events
        return with_grounding(events, lambda text: read_boxes_and_points(text, pictures[-1].payload.size, sent))

    def missing_encoder_feature(self) -> str | None:
        activation = self.config.vision_config.hidden_act
        return None if activation in ("silu", "swish") else f"the {activation} activation"
