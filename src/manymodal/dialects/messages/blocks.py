"""Anthropic's content blocks, as text and media."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationError

from manymodal.core.errors import InvalidRequest
from manymodal.core.request import DocumentPart, ImagePart, Sizing
from manymodal.dialects.body import Fields
from manymodal.dialects.built_in import Tagged, outline
from manymodal.dialects.content import as_parts, file_part
from manymodal.dialects.history import Draft, History, Piece, Unseen, passage, uploaded

# Beside these, every type that ends in _tool_use or _tool_result is a hosted tool's.
_SHOWN_AS_TEXT = ("search_result", "browser_state", "mcp_tool_listing")
_RESULT_PREFIXES = {"failed": "Error: ", "running": "Still running: "}


def is_shown_as_text(kind: str) -> bool:
    return kind in _SHOWN_AS_TEXT or kind.endswith(("_tool_use", "_tool_result"))


class _Picture(Fields):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Transformations(Fields):
    oversized_image: str = "downsize"


class _Plain(Tagged):
    """A block that may stand anywhere, even inside a document."""

    modelled = frozenset({"text", "image"})

    type: str
    text: str | None = None
    source: _Picture | None = None
    transformations: _Transformations = _Transformations()

    def pieces(self, where: str) -> list[Piece]:
        if self.type == "text":
            if self.text is None:
                raise InvalidRequest(f"{where} has type 'text' but no 'text' field.", where)
            return [self.text]
        if self.type == "image":
            return [self._image(where)]
        if self.type == "container_upload":
            return [uploaded(where)]
        if self.type == "fallback":  # it marks a change of model, and Anthropic's do not read it either
            return []
        if is_shown_as_text(self.type):
            return passage(*outline(self.as_sent, where, shows_media=False), heading=f"[{self.type[:64]}]")
        reason = f"{where} has type '{self.type[:40]}', which cannot be shown to the model in this place."
        return [Unseen(f"a block of type {self.type[:40]}", where, reason)]

    def _image(self, where: str) -> Piece:
        source = self.source
        if source and source.type == "file":
            return uploaded(where)
        if not source or source.type not in ("base64", "url"):
            raise InvalidRequest(f"{where} is an image, and needs a 'source' of type base64 or url.", where)
        if self.transformations.oversized_image == "error":
            return Unseen(
                "an image", where, f"{where}: images are scaled to fit, so oversized_image cannot be 'error'."
            )
        return ImagePart(source.url if source.type == "url" else f"data:;base64,{source.data}", where)


class _Source(_Picture):
    content: Any = None  # read a block at a time, since the limit on parts does not count this deep


def _lines(blocks: Any, where: str) -> Iterator[Piece]:
    for index, block in enumerate(blocks if isinstance(blocks, list) else [blocks]):
        if index:
            yield "\n"
        try:
            yield from [block] if isinstance(block, str) else _Plain.model_validate(block).pieces(f"{where}[{index}]")
        except ValidationError:
            raise InvalidRequest(f"{where}[{index}] must be a text or image block.", where) from None


class _Leaf(_Plain):
    """A block that may also stand inside a tool result."""

    modelled = _Plain.modelled | {"document", "tool_reference"}

    source: _Source | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str = ""

    def pieces(self, where: str) -> list[Piece]:
        if self.type == "tool_reference":
            return [f"{self.tool_name}\n"]
        if self.type == "document":
            return passage(*self._document(where), heading="\n".join(filter(None, (self.title, self.context))))
        return super().pieces(where)

    def _document(self, where: str) -> list[Piece]:
        match self.source:
            case _Source(type="text", data=text):
                return [text]
            case _Source(type="content", content=blocks):
                return list(_lines(blocks, f"{where}.source.content"))
            case _Source(type="base64", media_type=media_type, data=data):
                return [file_part(f"data:{media_type.replace(',', '')};base64,{data}", where, Sizing())]
            case _Source(type="url", url=url):
                return [DocumentPart(url, where)]
            case _Source(type="file"):
                return [uploaded(where)]
        raise InvalidRequest(
            f"{where} is a document, and needs a 'source' of type base64, url, text or content.", where
        )


Leaves = Annotated[list[_Leaf], BeforeValidator(as_parts)]


class Block(_Leaf):
    modelled = _Leaf.modelled | {"tool_use", "tool_result", "thinking"}

    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Leaves = []
    is_error: bool = False
    status: str = "completed"
    thinking: str = ""
    signature: str = ""

    def add_call(self, draft: Draft, where: str) -> None:
        if not self.name:
            raise InvalidRequest(f"{where} is a tool_use, and needs a 'name'.", where)
        draft.call(self.id, self.name, json.dumps(self.input, ensure_ascii=False))

    def add_result(self, history: History, where: str) -> None:
        prefix = _RESULT_PREFIXES.get("failed" if self.is_error else self.status)
        history.add("tool", [*filter(None, [prefix]), *pieces_of(self.content, f"{where}.content")], self.tool_use_id)


def pieces_of(blocks: Sequence[_Leaf], where: str) -> list[Piece]:
    return [piece for index, block in enumerate(blocks) for piece in block.pieces(f"{where}[{index}]")]
