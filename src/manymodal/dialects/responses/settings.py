"""The tools, effort and format in force, once the items that change them have been read."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from manymodal.core.errors import InvalidRequest
from manymodal.core.options import Effort
from manymodal.dialects.body import Fields, Items, refusal
from manymodal.dialects.formats import ResponseFormat
from manymodal.dialects.reasoning import ReasoningOptions
from manymodal.dialects.responses.items import Item
from manymodal.dialects.toolbox import Toolbox


class _Entry(Fields):
    definition: dict[str, Any] | None = None
    reference: dict[str, Any] | None = None


class _ToolUpdate(Fields):
    replace: Items[_Entry] = []
    add: Items[_Entry] = []
    remove: Items[dict[str, Any]] = []


class _TextUpdate(Fields):
    format: ResponseFormat | None = None


class _Update(Fields):
    reasoning: ReasoningOptions = ReasoningOptions()
    text: _TextUpdate = _TextUpdate()
    tools: _ToolUpdate = _ToolUpdate()


@dataclass
class Settings:
    toolbox: Toolbox
    effort: Effort | None
    format: ResponseFormat

    def update(self, item: Item, where: str) -> None:
        if item.type in ("additional_tools", "tool_search_output"):
            self.toolbox.add(item.as_sent.get("tools", []), f"{where}.tools")
        elif item.type == "configuration_update":
            try:
                update = _Update.model_validate(item.as_sent)
            except ValidationError as error:
                raise InvalidRequest(f"{where}.{refusal(error).message}", where) from None
            self.effort = update.reasoning.effort or self.effort
            self.format = update.text.format or self.format
            self._change_tools(update.tools, f"{where}.tools")

    def _change_tools(self, update: _ToolUpdate, where: str) -> None:
        if "replace" in update.model_fields_set:
            self.toolbox.withdraw_all()
        for reference in update.remove:
            self.toolbox.offer(reference, where, offered=False)
        for entry in (*update.replace, *update.add):
            if entry.definition:
                self.toolbox.add([entry.definition], where)
            else:
                self.toolbox.offer(entry.reference, where, offered=True)
