"""A conversation's items, read leniently, because clients replay them with fields missing or null."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from manymodal.dialects.body import Arguments
from manymodal.dialects.built_in import Tagged
from manymodal.dialects.content import ContentPart, as_parts

Parts = Annotated[list[ContentPart], BeforeValidator(as_parts)]


class Item(Tagged):
    modelled = frozenset(
        {
            "message",
            "agent_message",
            "reasoning",
            "item_reference",
            "function_call",
            "function_call_output",
            "custom_tool_call",
            "custom_tool_call_output",
        }
    )

    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    summary: Parts = []
    encrypted_content: Any = None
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
