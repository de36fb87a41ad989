"""A conversation's items, read leniently, because clients replay them with fields missing or null."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.request import Message, Part, Role, ToolCall
from manymodal.dialects.body import Arguments, Fields
from manymodal.dialects.content import ContentPart, PixelBounds, as_parts
from manymodal.dialects.responses.tools import Toolbox

Parts = Annotated[list[ContentPart], BeforeValidator(as_parts)]


class Item(Fields):
    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = []
    summary: Parts = []
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: Arguments = "{}"
    input: str = ""
    output: Parts = []

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}


def as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


@dataclass
class _Draft:
    role: Role
    parts: list[Part] = field(default_factory=list)
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None

    def message(self) -> Message:
        return Message(self.role, tuple(self.parts), None, self.reasoning or None, tuple(self.calls), self.call_id)


def _parts(parts: Sequence[ContentPart], where: str) -> list[Part]:
    return [part.translate(f"{where}[{index}]", PixelBounds()) for index, part in enumerate(parts)]


def to_messages(instructions: str | None, items: Sequence[tuple[str, Item]], toolbox: Toolbox) -> tuple[Message, ...]:
    """Each item comes with its place. The reasoning, text and calls of one reply become one message."""
    drafts = [_Draft("system", [instructions])] if instructions else []

    def reply(*, has_text: bool = False) -> _Draft:
        last = drafts[-1] if drafts else None
        if last is None or last.role != "assistant" or (has_text and last.parts and not last.calls):
            drafts.append(_Draft("assistant"))
        return drafts[-1]

    for where, item in items:
        if item.type == "reasoning":
            reply(has_text=True).reasoning += "\n\n".join(part.text or "" for part in item.content or item.summary)
        elif item.type in ("function_call", "custom_tool_call"):
            if not item.name:
                raise InvalidRequest(f"{where} is a call, and needs a 'name'.", where)
            is_custom = item.type == "custom_tool_call"
            arguments = json.dumps({"input": item.input}, ensure_ascii=False) if is_custom else item.arguments
            reply().calls.append(ToolCall(item.call_id, toolbox.shown_name(item.name, item.namespace), arguments))
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            drafts.append(_Draft("tool", _parts(item.output, f"{where}.output"), call_id=item.call_id))
        elif item.type != "message":
            raise Unsupported(f"{where} has type '{item.type[:40]}', which this server cannot show a model.", where)
        elif item.role is None or (item.role != "assistant" and "content" not in item.model_fields_set):
            raise InvalidRequest(f"{where} is a message, and needs a 'role' and 'content'.", where)
        elif item.role == "assistant":
            reply(has_text=True).parts += _parts(item.content, f"{where}.content")
        elif item.role != "user" and len(drafts) == 1 and drafts[0].role == "system":
            drafts[0].parts += ["\n\n", *_parts(item.content, f"{where}.content")]
        else:
            drafts.append(_Draft("user" if item.role == "user" else "system", _parts(item.content, f"{where}.content")))
    return tuple(draft.message() for draft in drafts)
