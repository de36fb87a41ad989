"""DeepSeek-VL2's prompt: its own chat format, and each picture as an overview and tiles."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from manymodal.backends.ops import Backend
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import InvalidRequest
from manymodal.core.prompt import Prompt
from manymodal.core.request import Chat, ImagePart
from manymodal.families.base import FamilyOptions
from manymodal.families.deepseek_v2.decoder import DeepseekV2
from manymodal.families.deepseek_v2.family import DeepseekV2Family
from manymodal.families.deepseek_vl2.boxes import read_boxes
from manymodal.families.deepseek_vl2.config import read_config
from manymodal.families.deepseek_vl2.encoder import DeepseekVl2Encoder
from manymodal.layers.model import Architecture, MediaEncoder
from manymodal.media.images import decoded_image, normalised, pixels_of
from manymodal.parsing.grounding import Size
from manymodal.prompting.own_format import refuse_template_features
from manymodal.prompting.placeholders import NO_PLACE, Filling, Piece, fill_placeholders
from manymodal.prompting.turns import TurnRules, fit_turns
from manymodal.weights.store import Weights

_MOST_IMAGES_TILED = 2
_TURNS = TurnRules(leading_system=True, later_system=False, repeated_roles=False, leading_assistant=False)


def _best_canvas(size: Size, candidates: Sequence[Sequence[int]]) -> Size:
    """The one that keeps the most pixels, and of those the smallest."""

    def merit(canvas: Sequence[int]) -> tuple[int, int]:
        scale = min(canvas[0] / size[0], canvas[1] / size[1])
        return min(int(size[0] * scale) * int(size[1] * scale), size[0] * size[1]), -canvas[0] * canvas[1]

    width, height = max(candidates, key=merit)
    return width, height


class DeepseekVl2Family(DeepseekV2Family):
    input_kinds = ("text", "image")
    runs_on_vllm = False
    auto_model_class = None
    markers = ("<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "<|grounding|>")
    chats_about_text = True
    unused_tensors = (r"^vision\.attn_pool\.",)

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        processor = checkpoint.read_json("processor_config.json")
        self._candidates = processor.get("candidate_resolutions") or self.config.candidate_resolutions
        self._mean, self._deviation = (processor.get(key, [0.5] * 3) for key in ("image_mean", "image_std"))
        self._placeholder = self.controls.id_of("<image>")

    def read_config(self) -> Any:
        return read_config(self.checkpoint.config)

    def template_sources(self) -> dict[str, str]:
        return {}  # a template left in the folder is the text model's

    def build_chat(self, chat: Chat) -> Prompt:
        refuse_template_features(chat)
        tiled = len(chat.images) <= _MOST_IMAGES_TILED
        fillings = (self._views(image, tiled and not image.sizing.low_detail) for image in chat.images)
        return fill_placeholders(chat, self._encode_turns(chat), {self._placeholder}, fillings, self.context_length)

    def _encode_turns(self, chat: Chat) -> list[int]:
        """The makers tokenize each piece by itself, and put a message's images before its text."""
        pretrained, encode, escape = self.tokenizer.pretrained, self.controls.encode, self.controls.escape
        turns = fit_turns((replace(m, parts=(*m.media, m.text)) for m in chat.messages), _TURNS)
        if turns[-1].role != "user" and chat.ending != "continue":
            raise InvalidRequest("The last message must be the user's, or one to be continued.", "messages")
        ids = [pretrained.bos_token_id]
        for turn in turns:
            if turn.role == "user":
                body = "".join(escape(part) if isinstance(part, str) else "<image>\n" for part in turn.parts).strip()
                first, *others = f"<|User|>: {body}\n\n<|Assistant|>:".split("<image>")
                ids += encode(first) + [token for piece in others for token in (self._placeholder, *encode(piece))]
            elif turn.media:
                raise InvalidRequest(NO_PLACE, turn.media[0].where)
            elif turn is turns[-1]:
                ids += encode(escape(turn.text.lstrip()))
            else:
                ids += encode(escape(turn.text.strip())) + [pretrained.eos_token_id] * (turn.role == "assistant")
        return ids

    def _views(self, part: ImagePart, tiled: bool) -> Filling:
        vision = self.config.vision_config
        tile = (vision.image_size, vision.image_size)

        def prepare(data: bytes) -> tuple[list[Tensor], Size]:
            canvases = self._candidates if tiled else [tile]
            with decoded_image(data, part.where, max(map(math.prod, canvases))) as (image, size):
                return [self._fitted(image, view) for view in (tile, _best_canvas(size, canvases))], size

        picture = self.media.load([part.url], part.where, tiled, prepare)
        side = -(-(vision.image_size // vision.patch_size) // self.config.projector_config.downsample_ratio)
        rows, columns = (side * pixels // vision.image_size for pixels in picture.tensors[1].shape[1:])
        return Filling(
            picture.key, [Piece(side * (side + 1) + 1 + rows * (columns + 1), picture.tensors)], picture.facts
        )

    def _fitted(self, image: Image.Image, size: Size) -> Tensor:
        scale = min(size[0] / image.width, size[1] / image.height)
        if min(image.size) * scale < 1:  # ImageOps.pad would round a sliver away and return only padding
            image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
        return pixels_of(ImageOps.pad(image, size, color=tuple(int(level * 255) for level in self._mean)))

    def read_grounding(self, text: str, picture_size: Size, prompt: Prompt) -> Mapping[str, Any] | None:
        return read_boxes(text, picture_size)

    def own_architecture(self) -> Architecture:
        return DeepseekV2(self.text_config, self.context_length, vl=True)

    def missing_encoder_feature(self) -> str | None:
        assumed = [
            (self.config, "tile_tag", "2D"),
            (self.config, "global_view_pos", "head"),
            (self.config.projector_config, "projector_type", "downsample_mlp_gelu"),
            (self.config.projector_config, "depth", 2),
        ]
        for config, key, value in assumed:
            if getattr(config, key, value) != value:
                return f"{key} = {getattr(config, key)}"
        return None

    def load_encoder(self, weights: Weights, backend: Backend) -> MediaEncoder:
        encoder = DeepseekVl2Encoder(self.config.vision_config, self.config.projector_config, weights, backend)
        return lambda views: encoder(*(normalised(x, self._mean, self._deviation) for x in views))

    def largest_media(self) -> list[Tensor]:
        tile, canvas = (self.config.vision_config.image_size,) * 2, max(self._candidates, key=math.prod)
        return [torch.zeros(3, *size, dtype=torch.uint8) for size in (tile, canvas)]
