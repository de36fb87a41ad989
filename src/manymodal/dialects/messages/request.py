"""The body of POST /v1/messages and of /v1/messages/count_tokens."""

from typing import Any, Literal

from pydantic import Field

from manymodal.core.options import OutputFormat
from manymodal.core.request import Chat, Message, Request, ToolChoice
from manymodal.dialects.body import Fields, Items
from manymodal.dialects.content import check_media_count
from manymodal.dialects.formats import ResponseFormat
from manymodal.dialects.generation import SamplingBody, StopStrings
from manymodal.dialects.messages.blocks import Leaves, Turn
from manymodal.dialects.reasoning import Effort, reasoning_controls
from manymodal.dialects.reply import Json
from manymodal.dialects.tools import checked_tools, function_tool, tool_choice

# Claude Code starts its system text with this. It changes with every request, and would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translate(self, tools: tuple[Json, ...]) -> ToolChoice:
        if self.type == "tool":
            return tool_choice(tools, "required", [self.name], parallel=False)
        mode = "required" if self.type == "any" else self.type
        return tool_choice(tools, mode, parallel=not self.disable_parallel_tool_use)


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"] = "adaptive"
    budget_tokens: int | None = Field(None, ge=0)


class OutputConfig(Fields):
    format: ResponseFormat | None = None
    effort: Effort | None = None


def _is_the_clients(tool: Json) -> bool:
    """Anthropic's own tools have a dated type, and no schema that a model could be shown."""
    return tool.get("type") in (None, "custom")


class CountTokensBody(SamplingBody):
    messages: Items[Turn] = Field(min_length=1)
    system: Leaves = []
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: StopStrings = []
    tools: Items[dict[str, Any]] = []
    tool_choice: Choice = Choice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None
    chat_template_kwargs: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] = "disabled"

    @property
    def ignored_tools(self) -> list[str]:
        return [str(tool["type"]) for tool in self.tools if not _is_the_clients(tool)]

    def translate(self) -> Request:
        messages = self._system()
        for index, turn in enumerate(self.messages):
            messages += turn.translate(f"messages[{index}]")
        renamed = ({k.replace("input_schema", "parameters"): v for k, v in tool.items()} for tool in self.tools)
        tools = checked_tools([function_tool(tool) for tool in renamed if _is_the_clients(tool)], "tools")
        wanted = 0 if self.thinking.type == "disabled" else self.thinking.budget_tokens
        budget, variables = reasoning_controls(self.output_config.effort, wanted, self.chat_template_kwargs)
        last = messages[-1]
        if last.role == "assistant" and len(messages) > 1 and not (last.text or last.media or last.tool_calls):
            messages.pop()
        is_prefill = last.role == "assistant" and last.text and not last.tool_calls
        chat = Chat(
            tuple(messages),
            tools,
            "continue" if is_prefill else "reply",
            variables,
            tool_choice=self.tool_choice.translate(tools),
            truncate=self.truncation == "auto",
        )
        check_media_count(chat)
        options = self._options(
            max_tokens=self.max_tokens, stop=self.stop_sequences, output_format=self._format(), reasoning_budget=budget
        )
        return Request(chat, options)

    def _system(self) -> list[Message]:
        parts = [block.part(f"system[{index}]") for index, block in enumerate(self.system)]
        if parts and isinstance(parts[0], str) and parts[0].startswith(_BILLING):
            parts[0] = parts[0].partition("\n")[2].lstrip()
        return [Message("system", tuple(parts))] if any(parts) else []

    def _format(self) -> OutputFormat | None:
        if self.output_config.format:
            return self.output_config.format.translate("output_config.format")
        return self.output_format.translate("output_format") if self.output_format else None


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1)
