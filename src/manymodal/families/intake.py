"""Fits a chat's media to the kinds that a model takes."""

from collections.abc import Collection
from dataclasses import dataclass

from manymodal.core.errors import Unsupported
from manymodal.core.request import AudioPart, Chat
from manymodal.media.loader import MediaLoader

_GGUF_PICTURES = " Among GGUF models only Qwen2-VL sees, and it needs its projector (mmproj) file beside it."


@dataclass(frozen=True)
class Intake:
    input_kinds: tuple[str, ...]
    request_fields: Collection[str]
    media: MediaLoader
    is_gguf: bool

    def admit(self, chat: Chat) -> Chat:
        asked = dict(chat.family_fields)
        for part in chat.media:
            if part.kind not in self.input_kinds:
                kinds = " and ".join(self.input_kinds)
                hint = _GGUF_PICTURES if self.is_gguf and part.kind != "audio" else ""
                raise Unsupported(f"{part.where} is {part.kind}, but this model takes only {kinds}.{hint}", part.where)
            if not isinstance(part, AudioPart):
                asked |= {name: 1 for name in ("min_pixels", "max_pixels") if getattr(part.sizing, name)}
        for name in sorted(asked.keys() - set(self.request_fields)):
            raise Unsupported(f"This model cannot honour '{name}'.", name)
        return chat
