"""Anthropic's turns and content blocks, as messages."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.request import ImagePart, Message, Part, ToolCall
from manymodal.dialects.body import Fields
from manymodal.dialects.content import as_parts


class Source(Fields):
    type: str
    data: str = ""
    url: str = ""


class _Leaf(Fields):
    """A block that may also stand inside a tool result."""

    type: str
    text: str | None = None
    source: Source | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str | None = None

    def part(self, where: str) -> Part:
        source = self.source.type if self.source else None
        if self.type == "text" and self.text is not None:
            return self.text
        if self.type == "tool_reference" and self.tool_name:
            return f"{self.tool_name}\n"
        if self.source and self.type == "image" and source in ("base64", "url"):
            return ImagePart(self.source.url if source == "url" else f"data:;base64,{self.source.data}", where)
        if self.source and self.type == "document" and source == "text":
            return "\n".join(filter(None, (self.title, self.context, self.source.data))) + "\n\n"
        raise Unsupported(
            f"{where} has type '{self.type[:40]}', and cannot be shown to the model. The blocks that can are text, "
            "an image from base64 or a URL, a plain-text document, and in their own turns tool_use, tool_result and "
            "thinking.",
            where,
        )


Leaves = Annotated[list[_Leaf], BeforeValidator(as_parts)]


class Block(_Leaf):
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Leaves = []
    is_error: bool = False
    thinking: str = ""


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], BeforeValidator(as_parts)]

    def translate(self, where: str) -> list[Message]:
        blocks = [(f"{where}.content[{index}]", block) for index, block in enumerate(self.content)]
        if self.role == "assistant":
            return [_reply(blocks)]
        # Templates expect results straight after their calls.
        results = [_result(place, block) for place, block in blocks if block.type == "tool_result"]
        parts = tuple(block.part(place) for place, block in blocks if block.type != "tool_result")
        return [*results, Message(self.role, parts)] if parts or not results else results


def _result(where: str, block: Block) -> Message:
    parts = [leaf.part(f"{where}.content[{index}]") for index, leaf in enumerate(block.content)]
    return Message("tool", ("Error: ", *parts) if block.is_error else tuple(parts), tool_call_id=block.tool_use_id)


def _reply(blocks: list[tuple[str, Block]]) -> Message:
    parts, calls, thoughts = [], [], []
    for where, block in blocks:
        if block.type == "tool_use":
            if not block.name:
                raise InvalidRequest(f"{where} is a tool_use, and needs a 'name'.", where)
            calls.append(ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False)))
        elif block.type in ("thinking", "redacted_thinking"):  # only its maker can read a redacted one
            thoughts.append(block.thinking)
        else:
            parts.append(block.part(where))
    return Message("assistant", tuple(parts), reasoning="".join(thoughts) or None, tool_calls=tuple(calls))
