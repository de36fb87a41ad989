"""Any other image-text model that transformers loads, prepared by its own processor."""

import contextlib
import hashlib
import math
import threading
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.prompt import MediaSpan, Prompt
from manymodal.core.request import Chat, ImagePart
from manymodal.families.base import FamilyOptions
from manymodal.families.chat import Family
from manymodal.families.image_text.processor import load_processor
from manymodal.media.allowance import DECODING
from manymodal.media.images import Picture

_MOST_ASPECT_RATIO = 200
_LOW_DETAIL_SIZE = (512, 512)
_WANTED_PIXELS = 2048 * 2048  # few processors keep more
_ALL_PIXELS = 1 << 26  # of a request's pictures, which the processor is given together


def _fitted(picture: Picture, part: ImagePart, most_pixels: int) -> Image.Image:
    image, size = picture.decode()
    if max(size) > _MOST_ASPECT_RATIO * min(size):  # processors enlarge by the short side
        reason = f"{part.where}: one side of the image may be at most {_MOST_ASPECT_RATIO} times the other."
        raise InvalidRequest(reason, part.where)
    if part.sizing.low_detail:
        image.thumbnail(_LOW_DETAIL_SIZE)
    elif (scale := math.sqrt(most_pixels / math.prod(image.size))) < 1:
        image.thumbnail((image.width * scale, image.height * scale))
    return image


class ImageTextFamily(Family):
    input_kinds = ("text", "image")
    runs_on_vllm = False
    auto_model_class = "AutoModelForImageTextToText"

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        self._processor = load_processor(checkpoint.folder)
        self._processor_lock = threading.Lock()
        super().__init__(checkpoint, options)
        # The processor tokenizes for itself. Each escape comes out of it as one id, to be replaced afterwards.
        escapes = self.controls.escapes
        tokenizer = self._processor.tokenizer
        tokenizer.add_tokens([transformers.AddedToken(escape, normalized=False) for escape in escapes.values()])
        self._typed = {tokenizer.convert_tokens_to_ids(escape): spelling for spelling, escape in escapes.items()}

    def template_sources(self) -> dict[str, str]:
        source = self._processor.chat_template
        return {"default": source} if isinstance(source, str) else dict(source or super().template_sources())

    def build_chat(self, chat: Chat) -> Prompt:
        digest, pictures = hashlib.sha256(), []
        for part in chat.images:
            data, is_low = self.media.fetch(part.url, part.where), part.sizing.low_detail
            digest.update(hashlib.sha256(data).digest() + bytes([is_low]))
            pictures.append(Picture(data, part.where, math.prod(_LOW_DETAIL_SIZE) if is_low else _WANTED_PIXELS))
        with DECODING.reserved(sum(picture.memory for picture in pictures)):
            is_crowded = sum(picture.pixels for picture in pictures) > _ALL_PIXELS
            share = _ALL_PIXELS // len(pictures) if is_crowded else _ALL_PIXELS
            images = [_fitted(picture, part, share) for picture, part in zip(pictures, chat.images, strict=True)]
            bare = self.template is None and bool(images)
            inputs = self._process_bare(chat, images) if bare else self._process(self.render(chat), images)
        inputs = self._restore_typed_text(inputs)
        ids = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        media = [MediaSpan(0, len(ids), digest.digest(), inputs)] if inputs else []
        return Prompt(ids, media, opens_reply=chat.ending == "reply")

    def _process_bare(self, chat: Chat, images: list[Image.Image]) -> dict[str, Any]:
        """A model with no chat template, such as PaliGemma, takes pictures and one text."""
        if len(chat.messages) > 1 or chat.messages[0].role != "user":
            raise Unsupported("This model has no chat template, so it takes a single user message.", "messages")
        text, placeholder = (
            self.controls.escape(chat.messages[0].text),
            str(getattr(self._processor, "image_token", None) or ""),
        )
        # Some processors add the placeholders themselves, and the others expect them in the text.
        with contextlib.suppress(InvalidRequest):
            inputs = self._process(text, images)
            if not placeholder or self._processor.tokenizer.convert_tokens_to_ids(placeholder) in inputs["input_ids"]:
                return inputs
        return self._process(placeholder * len(images) + text, images)

    def _process(self, rendered: str, images: list[Image.Image]) -> dict[str, Any]:
        bos = self._processor.tokenizer.bos_token
        options = {"add_special_tokens": False} if bos and rendered.startswith(bos) else {}
        try:
            with self._processor_lock:
                batch = [images] if images else None
                return dict(self._processor(text=[rendered], images=batch, return_tensors="pt", **options))
        except (ValueError, IndexError, StopIteration) as error:
            reason = f"The model's processor refused these messages: {str(error)[:300]}"
            raise InvalidRequest(reason, "messages") from error

    def _restore_typed_text(self, inputs: dict[str, Any]) -> dict[str, Any]:
        ids = inputs["input_ids"]
        if self._typed.keys().isdisjoint(ids[0].tolist()):
            return inputs
        as_text = self.controls.encode_as_text
        runs = [as_text(self._typed[token]) if token in self._typed else [token] for token in ids[0].tolist()]
        lengths = torch.tensor([len(run) for run in runs])
        per_token = {
            name: x.repeat_interleave(lengths, dim=1)
            for name, x in inputs.items()
            if isinstance(x, Tensor) and x.shape[:2] == ids.shape and not name.startswith(("pixel", "image"))
        }
        return inputs | per_token | {"input_ids": torch.tensor([[token for run in runs for token in run]])}

    def reference_media_inputs(self, prompt: Prompt) -> Mapping[str, Any]:
        return prompt.media[0].payload if prompt.media else {}
