"""SmolVLM and Idefics3: a picture is cut into tiles, and each tile becomes a run of tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from manymodal.backends.ops import Backend
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import ContextLengthExceeded, InvalidRequest
from manymodal.core.prompt import MediaInput, MediaSpan, Prompt
from manymodal.core.request import Chat, ImagePart
from manymodal.families.base import FamilyOptions
from manymodal.families.chat import Family
from manymodal.families.smolvlm.encoder import SmolVlmEncoder
from manymodal.layers.llama import Llama
from manymodal.layers.model import Architecture, MediaEncoder
from manymodal.layers.vit import missing_activation
from manymodal.media.images import decoded_image, normalised
from manymodal.media.loader import Prepared
from manymodal.prompting.placeholders import NO_PLACE, Filling, Piece, fill_placeholders
from manymodal.weights.store import Weights

_PLACEHOLDER = "<image>"
_FRAME = "<fake_token_around_image>"

Grid = tuple[int, int]


def _spelling(rows: int, columns: int) -> str:
    """A placeholder for each tile of the grid, then one for the whole picture."""
    grid = "".join(
        "".join(f"{_FRAME}<row_{row + 1}_col_{column + 1}>{_PLACEHOLDER}" for column in range(columns)) + "\n"
        for row in range(rows)
    )
    return (grid and grid + "\n") + f"{_FRAME}<global-img>{_PLACEHOLDER}{_FRAME}"


class SmolVlmFamily(Family):
    input_kinds = ("text", "image")
    auto_model_class = "AutoModelForImageTextToText"

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        # Always Pillow's resizing, so that answers do not depend on whether torchvision is installed.
        self._processor = transformers.Idefics3ImageProcessorPil.from_pretrained(checkpoint.folder)
        self._tile_size = self._processor.max_image_size["longest_edge"]
        side = self._tile_size // self.config.vision_config.patch_size // self.config.scale_factor
        self._tokens_per_tile = side**2

    def build_chat(self, chat: Chat) -> Prompt:
        text, *after_each = self.render(chat).split(_PLACEHOLDER)
        if len(after_each) != len(chat.images):
            raise InvalidRequest(NO_PLACE, "messages")
        tiles: list[Filling] = []
        for image, after in zip(chat.images, after_each, strict=True):
            picture = self._cut_into_tiles(image)
            for index, tile in enumerate(picture.tensors):
                tiles.append(Filling(picture.key + index.to_bytes(2), [Piece(self._tokens_per_tile, tile)]))
            if (tokens := len(tiles) * self._tokens_per_tile) > self.context_length:
                raise ContextLengthExceeded(self.context_length, tokens, "messages", exact=False)
            text += _spelling(*picture.facts) + after
        return fill_placeholders(
            chat, self.controls.encode(text), {self.config.image_token_id}, tiles, self.context_length
        )

    def _cut_into_tiles(self, part: ImagePart) -> Prepared[Grid]:
        def prepare(data: bytes) -> tuple[list[Tensor], Grid]:
            with decoded_image(data, part.where, self._processor.size["longest_edge"] ** 2) as (image, _):
                cut = self._processor(
                    [[image]],
                    do_image_splitting=self._processor.do_image_splitting and not part.sizing.low_detail,
                    return_row_col_info=True,
                    do_rescale=False,
                    do_normalize=False,
                    do_pad=False,
                )
            return list(torch.from_numpy(np.stack(cut["pixel_values"][0]))), (cut["rows"][0][0], cut["cols"][0][0])

        return self.media.load([part.url], part.where, part.sizing, prepare)

    def _normalised(self, tile: Tensor) -> Tensor:
        return normalised(tile, self._processor.image_mean, self._processor.image_std)

    def own_architecture(self) -> Architecture:
        tied = self.config.tie_word_embeddings
        return Llama(self.text_config, self.context_length, bodies=("model.text_model",), tied=tied)

    def missing_encoder_feature(self) -> str | None:
        vision = self.config.vision_config
        if vision.image_size != self._tile_size:
            return "tiles of another size than the vision tower's"
        return missing_activation(vision.hidden_act)

    def load_encoder(self, weights: Weights, backend: Backend) -> MediaEncoder:
        encoder = SmolVlmEncoder(self.config, weights.under("model"), backend)
        return lambda tile: encoder(self._normalised(tile))

    def largest_media(self) -> Tensor:
        return torch.zeros(3, self._tile_size, self._tile_size, dtype=torch.uint8)

    def reference_media_inputs(self, prompt: Prompt) -> Mapping[str, Any]:
        if not prompt.media:
            return {}
        return {"pixel_values": torch.stack([self._normalised(span.payload) for span in prompt.media])[None]}

    def vllm_media(self, prompt: Prompt) -> list[MediaInput]:
        def tile(span: MediaSpan) -> MediaInput:
            pixels = self._normalised(span.payload)[None]
            whole = {"pixel_values": pixels, "pixel_attention_mask": torch.ones_like(pixels[:, 0], dtype=torch.bool)}
            return MediaInput("image", span, whole | {"num_patches": torch.tensor(1)}, tuple(whole))

        return [tile(span) for span in prompt.media]
