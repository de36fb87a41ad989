"""Qwen2-VL's prompt: media at their own resolution, each token with a time, a row and a column."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
import transformers
from pydantic import Field
from torch import Tensor

from manymodal.backends.ops import Backend
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.core.prompt import MediaInput, MediaSpan, Prompt
from manymodal.core.request import Chat, ImagePart, Request, VideoPart
from manymodal.core.sampling import Sampling
from manymodal.families.base import FamilyOptions
from manymodal.families.chat import Family, ModelOptions
from manymodal.families.qwen2_vl.boxes import marked_boxes
from manymodal.families.qwen2_vl.decoder import Qwen2Vl
from manymodal.families.qwen2_vl.encoder import Qwen2VlEncoder, patches_of
from manymodal.families.qwen2_vl.frames import Bounds, Frames, FrameSizer
from manymodal.families.qwen2_vl.positions import Grid, by_part, positions_in
from manymodal.layers.llama import Llama
from manymodal.layers.model import MediaEncoder
from manymodal.layers.vit import missing_activation
from manymodal.media.images import normalised
from manymodal.parsing.grounding import Size, grounding
from manymodal.prompting.placeholders import Filling, Piece, fill_placeholders
from manymodal.weights.store import Weights

BOX_SCALE = 1000


class Qwen2VlOptions(ModelOptions):
    min_pixels: int | None = Field(None, gt=0)
    max_pixels: int | None = Field(None, ge=28 * 28)  # requests may ask for less, but not for more


def _mean_and_deviation(processor: Any) -> tuple[list[float], list[float]]:
    """For pixels from 0 to 1."""
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    stated = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, deviation = ((torch.tensor(x, dtype=torch.float64).expand(3) / scale).tolist() for x in stated)
    return mean, deviation


class Qwen2VlFamily(Family):
    input_kinds = ("text", "image", "video")
    auto_model_class = "AutoModelForImageTextToText"
    options_class = Qwen2VlOptions
    request_fields = ("min_pixels", "max_pixels")
    markers = tuple(f"<|{name}_{side}|>" for name in ("object_ref", "box", "quad") for side in ("start", "end"))
    decoder_class: ClassVar[type[Llama]] = Qwen2Vl
    encoder_class: ClassVar[Any] = Qwen2VlEncoder

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
        self._mean, self._deviation = _mean_and_deviation(processor)
        vision, cap = self.config.vision_config, self.options.max_pixels
        self._side = side = vision.patch_size * vision.spatial_merge_size
        if cap and cap < side**2:
            raise LoadError(f"Model option max_pixels must be at least {side**2}, which is one token.")
        # Despite their names, these two are areas.
        default = Bounds(self.options.min_pixels or processor.size.shortest_edge, cap or processor.size.longest_edge)
        self._sizer = FrameSizer(
            self.media, side, vision.temporal_patch_size, default, cap, self.context_length, processor.resample
        )

    def build_chat(self, chat: Chat) -> Prompt:
        prompt = self.with_media(chat, self.render(chat))
        return replace(prompt, positions=positions_in(prompt, self._grid)) if prompt.media else prompt

    def with_media(self, chat: Chat, rendered: str) -> Prompt:
        return self._filled(chat, rendered, self._fillings(chat))

    def times(self, spans: Sequence[MediaSpan]) -> Sequence[int]:
        """Of one part's pairs of frames, as positions from the first."""
        return range(len(spans))

    def build_generate_kwargs(self, request: Request, prompt: Prompt) -> Sampling:
        sampling, asked = super().build_generate_kwargs(request, prompt), request.options
        # The checkpoint spells "greedy" as top_k 1 and top_p 0.001, which would cancel a client's temperature.
        if asked.temperature is None or self.generation_config.get("top_k") != 1:
            return sampling
        top_k, top_p = 0 if asked.top_k is None else sampling.top_k, 1.0 if asked.top_p is None else sampling.top_p
        return replace(sampling, top_k=top_k, top_p=top_p)

    def read_grounding(self, text: str, picture_size: Size, prompt: Prompt) -> Mapping[str, Any] | None:
        return grounding(picture_size, marked_boxes(text, BOX_SCALE, picture_size))

    def own_architecture(self) -> Llama:
        bodies = ("model.language_model", "model")  # which it is depends on the release that saved it
        tied = self.config.tie_word_embeddings
        return self.decoder_class(self.text_config, self.context_length, bodies=bodies, tied=tied)

    def missing_encoder_feature(self) -> str | None:
        return missing_activation(self.config.vision_config.hidden_act)

    def load_encoder(self, weights: Weights, backend: Backend) -> MediaEncoder:
        tower = "model.visual" if any(name.startswith("model.visual.") for name in weights.stored) else "visual"
        encoder = self.encoder_class(self.config.vision_config, weights.under(tower), backend)
        return lambda frames: encoder(self._normalised(frames))

    def largest_media(self) -> Frames:
        pixels = max(self._sizer.default.most, self._sizer.default.least)
        tokens = min(-(-pixels // self._side**2), self.context_length)
        return Frames(torch.zeros(1, 3, self._side, tokens * self._side, dtype=torch.uint8))

    def reference_media_inputs(self, prompt: Prompt) -> Mapping[str, Any]:
        ids = torch.tensor([prompt.token_ids])
        parts = [self.media_input(spans, self._is_video(prompt, spans[0])) for spans in by_part(prompt)]
        # Without the token types, generate uses plain positions and says nothing.
        inputs = {"mm_token_type_ids": (ids == self.config.image_token_id) + 2 * (ids == self.config.video_token_id)}
        for name in {name for part in parts for name in part.tensors}:
            tensors = [part.tensors[name] for part in parts if name in part.tensors]
            inputs[name] = torch.cat(tensors) if name.startswith("pixel_values") else torch.stack(tensors)
        return inputs

    def vllm_media(self, prompt: Prompt) -> list[MediaInput]:
        return [self.media_input(spans, self._is_video(prompt, spans[0])) for spans in by_part(prompt)]

    def media_input(self, spans: list[MediaSpan], is_video: bool) -> MediaInput:
        vision, (width, height) = self.config.vision_config, spans[0].payload.size
        kind, name = ("video", "pixel_values_videos") if is_video else ("image", "pixel_values")
        pixels = torch.cat([patches_of(self._normalised(span.payload), vision) for span in spans])
        grid = torch.tensor([len(spans), height // vision.patch_size, width // vision.patch_size])
        whole = replace(spans[-1], start=spans[0].start, length=spans[-1].end - spans[0].start)
        return MediaInput(kind, whole, {name: pixels, f"{kind}_grid_thw": grid}, (name,))

    def _filled(self, chat: Chat, rendered: str, fillings: Iterator[Filling]) -> Prompt:
        placeholders = {self.config.image_token_id, self.config.video_token_id}
        return fill_placeholders(chat, self.controls.encode(rendered), placeholders, fillings, self.context_length)

    def _fillings(self, chat: Chat) -> Iterator[Filling]:
        def piece(frames: Frames) -> Piece:
            return Piece(frames.size[0] * frames.size[1] // self._side**2, frames)

        videos = sum(isinstance(part, VideoPart) for part in chat.media)
        for part in chat.media:
            if isinstance(part, ImagePart):
                picture = self._sizer.picture(part)
                yield Filling(picture.key, [piece(Frames(picture.tensors[0]))], picture.facts)
            elif isinstance(part, VideoPart):
                key, pairs = self._sizer.video(part, max(1, self.context_length // 2 // videos))
                yield Filling(key, [*map(piece, pairs)])

    def _grid(self, spans: list[MediaSpan]) -> Grid:
        width, height = spans[0].payload.size
        return self.times(spans), height // self._side, width // self._side

    def _is_video(self, prompt: Prompt, span: MediaSpan) -> bool:
        return bool(prompt.token_ids[span.start] == self.config.video_token_id)

    def _normalised(self, frames: Frames) -> Tensor:
        return normalised(frames.pixels, self._mean, self._deviation)
