"""The calls and results of a provider's built-in tools, of which there are too many kinds to model one by one."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from pydantic import SerializerFunctionWrapHandler, model_serializer, model_validator

from manymodal.core.request import AudioPart, DocumentPart, ImagePart
from manymodal.dialects.body import Fields
from manymodal.dialects.history import Piece, Unseen

# These mean something only to the provider.
BOOKKEEPING = frozenset(
    {
        "type",
        "id",
        "call_id",
        "tool_use_id",
        "approval_request_id",
        "container_id",
        "caller",
        "execution",
        "fingerprint",
        "signature",
        "cache_control",
        "prompt_cache_breakpoint",
        "citations",
        "media_type",
        "pending_safety_checks",
        "acknowledged_safety_checks",
        "internal_chat_message_metadata_passthrough",
    }
)


class Tagged(Fields):
    """An object whose `type` says what its other fields mean. Those of a type that is not modelled stay as sent."""

    modelled: ClassVar[frozenset[str]]

    as_sent: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _set_aside(cls, data: Any) -> Any:
        kind = data.get("type") if isinstance(data, dict) else None
        if not isinstance(kind, str) or kind in cls.modelled:
            return data
        return {"type": kind, "as_sent": {key: value for key, value in data.items() if value is not None}}

    @model_serializer(mode="wrap")
    def _as_it_was_sent(self, fields_of: SerializerFunctionWrapHandler) -> Any:
        """The response store keeps this, so it must not show how we hold it."""
        return fields_of(self) if getattr(self, "type", None) in self.modelled else self.as_sent


def outline(fields: Mapping[str, Any], where: str, *, shows_media: bool) -> list[Piece]:
    """A line for each value. Chat formats have no place for media in an assistant's turn, so there it is a note."""
    return list(_lines("", {key: value for key, value in fields.items() if key != "type"}, where, shows_media))


def _lines(key: str, value: Any, where: str, shows_media: bool) -> Iterator[Piece]:
    if value is None or value == "" or key in BOOKKEEPING or (key, value) == ("status", "completed"):
        return
    if key.startswith("encrypted_"):
        yield Unseen("encrypted content", where)
    elif key == "file_id":
        yield Unseen("a stored file", where)
    elif isinstance(value, list):
        for member in value:
            yield from _lines(key, member, where, shows_media)
    elif isinstance(value, dict):
        yield from _members(key, value, where, shows_media)
    elif key in ("image_url", "audio_url") or (key == "url" and str(value).startswith("data:")):
        part = (AudioPart if key == "audio_url" else ImagePart)(str(value), where)
        yield part if shows_media else Unseen(part.noun, where)
    else:
        yield f"{key[:64]}: {value}\n"


def _members(key: str, fields: Mapping[str, Any], where: str, shows_media: bool) -> Iterator[Piece]:
    kind = fields.get("type")
    if kind == "base64" and fields.get("media_type") == "application/pdf":
        yield from (DocumentPart(f"data:application/pdf;base64,{fields.get('data')}", where), "\n")
    elif kind == "base64":
        yield from _lines("image_url", f"data:;base64,{fields.get('data')}", where, shows_media)
    elif kind == "image" and "url" in fields:
        yield from _lines("image_url", fields["url"], where, shows_media)
    elif fields.get("file_type") in ("image", "pdf"):
        yield Unseen("the content of a file", where)
    else:
        if key in ("action", "outcome", "operation") and isinstance(kind, str):
            yield f"{key}: {kind}\n"
        for name, value in fields.items():
            yield from _lines(name, value, where, shows_media)
