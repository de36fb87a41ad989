"""SmolVLM and Idefics3: a picture is cut into tiles, and each tile becomes a run of tokens."""

import hashlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers
from cachetools import LRUCache
from torch import Tensor

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import ContextLengthExceeded, InvalidRequest
from manymodal.core.prompt import MediaSpan, Prompt
from manymodal.core.request import Chat, ImagePart
from manymodal.families.base import Family, FamilyOptions
from manymodal.kernels.interface import Kernels
from manymodal.media.fetch import fetch
from manymodal.media.images import decode_image
from manymodal.nn import llama, siglip
from manymodal.nn.decoder import BatchedModel
from manymodal.nn.weights import Weights

_SLOT = "<image>"
_FRAME = "<fake_token_around_image>"
_RECENT_PICTURE_BYTES = 128 << 20


@dataclass(frozen=True)
class _Picture:
    key: bytes
    tiles: Tensor  # uint8 [rows * columns + 1, 3, size, size]; the last shows the whole picture
    rows: int
    columns: int

    def spelling(self, tokens_per_tile: int) -> str:
        slots = _SLOT * tokens_per_tile
        grid = "".join(
            "".join(f"{_FRAME}<row_{row + 1}_col_{column + 1}>{slots}" for column in range(self.columns)) + "\n"
            for row in range(self.rows)
        )
        return (grid and grid + "\n") + f"{_FRAME}<global-img>{slots}{_FRAME}"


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
        # Every turn of a conversation sends its pictures again.
        self._recent: LRUCache[bytes, _Picture] = LRUCache(_RECENT_PICTURE_BYTES, lambda picture: picture.tiles.nbytes)
        self._recent_lock = threading.Lock()

    def encode_chat(self, chat: Chat, rendered: str) -> Prompt:
        images = chat.images
        text, *after_each = rendered.split(_SLOT)
        if len(after_each) != len(images):
            raise InvalidRequest(
                "The model's chat template has no place for an image in one of these turns.", "messages"
            )
        tiles: list[tuple[bytes, Tensor]] = []
        for image, after in zip(images, after_each, strict=True):
            picture = self._picture(image)
            tiles += [(picture.key + index.to_bytes(2), tile) for index, tile in enumerate(picture.tiles)]
            if (tokens := len(tiles) * self._tokens_per_tile) > self.context_length:
                raise ContextLengthExceeded(self.context_length, f"more than {tokens} tokens", "messages")
            text += picture.spelling(self._tokens_per_tile) + after
        prompt = super().encode_chat(chat, text)
        slots = [place for place, token in enumerate(prompt.token_ids) if token == self.config.image_token_id]
        starts = zip(slots[:: self._tokens_per_tile], tiles, strict=True)
        return replace(prompt, media=[MediaSpan(start, self._tokens_per_tile, *tile) for start, tile in starts])

    def _picture(self, part: ImagePart) -> _Picture:
        data = fetch(part.url, part.where, self.options.fetch_policy)
        key = hashlib.sha256(data).digest() + bytes([part.low_detail])
        with self._recent_lock:
            if picture := self._recent.get(key):
                return picture
        cut = self._processor(
            [[decode_image(data, part.where)]],
            do_image_splitting=self._processor.do_image_splitting and not part.low_detail,
            return_row_col_info=True,
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
        )
        tiles = torch.from_numpy(np.stack(cut["pixel_values"][0]))
        picture = _Picture(key, tiles, cut["rows"][0][0], cut["cols"][0][0])
        with self._recent_lock:
            self._recent[key] = picture
        return picture

    def _normalised(self, tile: Tensor) -> Tensor:
        processor = self._processor
        pixels = tile.float() * (processor.rescale_factor if processor.do_rescale else 1)
        if not processor.do_normalize:
            return pixels
        mean, deviation = (torch.tensor(x).view(-1, 1, 1) for x in (processor.image_mean, processor.image_std))
        return (pixels - mean) / deviation

    def missing_batched_feature(self) -> str | None:
        vision = self.config.vision_config
        if vision.hidden_act not in siglip.ACTIVATIONS:
            return f"the {vision.hidden_act} activation"
        if vision.image_size != self._tile_size:
            return "tiles of another size than the vision tower's"
        return llama.missing_feature(self.text_config, self.context_length)

    def load_batched(self, weights: Weights, kernels: Kernels) -> BatchedModel:
        vision, merge = self.config.vision_config, self.config.scale_factor
        tower = siglip.SiglipTower(vision, weights.under("model.vision_model"), kernels)
        shape = (self.text_config.hidden_size, vision.hidden_size * merge**2)
        projection = kernels.matrix(weights.tensor("model.connector.modality_projection.proj.weight", *shape))
        connector = kernels.program(self._tokens_per_tile)
        connector.linear("merged", "embeddings", projection)

        def encode_tile(tile: Tensor) -> Tensor:
            # Each square of merge x merge patches becomes one token.
            squares = tower(self._normalised(tile)).unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2)
            return connector.run({"merged": squares.reshape(self._tokens_per_tile, -1)})

        tied = self.config.tie_word_embeddings
        decoder = llama.load_decoder(self.text_config, weights, kernels, body="model.text_model", tied=tied)
        return BatchedModel(decoder, encode_tile)

    def reference_media_inputs(self, prompt: Prompt) -> Mapping[str, Any]:
        if not prompt.media:
            return {}
        return {"pixel_values": torch.stack([self._normalised(span.payload) for span in prompt.media])[None]}
