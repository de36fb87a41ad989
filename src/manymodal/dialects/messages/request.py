"""The body of POST /v1/messages and of /v1/messages/count_tokens."""

from typing import Any, Literal

from pydantic import Field

from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.options import Effort, OutputFormat
from manymodal.core.request import Chat, Request, ToolChoice
from manymodal.dialects.body import Fields, Items
from manymodal.dialects.formats import ResponseFormat
from manymodal.dialects.generation import SamplingBody, StopStrings
from manymodal.dialects.history import Piece
from manymodal.dialects.messages.blocks import Leaves, pieces_of
from manymodal.dialects.messages.turns import Turn, replay
from manymodal.dialects.reasoning import reasoning_controls
from manymodal.dialects.reply import Json
from manymodal.dialects.token_limit import TokenLimit
from manymodal.dialects.toolbox import Toolbox
from manymodal.dialects.tools import tool_choice

# Claude Code starts its system text with this. It changes with every request, and would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"


class ThreadNotFound(InvalidRequest):
    code = "thread_not_found"  # on which Anthropic's clients send the whole conversation again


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
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "adaptive"
    budget_tokens: int | None = Field(None, ge=0)


class OutputConfig(Fields):
    format: ResponseFormat | None = None
    effort: Effort | None = None


class Thread(Fields):
    type: str = "create"  # which comes with the whole conversation
    previous_message_id: str | None = None


class Resumption(Fields):
    token: str | None = None


def _own_tool(tool: Json) -> Json:
    """Here 'custom' is the type of an ordinary function, even one with no schema."""
    return tool | {"type": "function"} if tool.get("type") == "custom" and "custom" not in tool else tool


class CountTokensBody(SamplingBody):
    messages: Items[Turn] = Field(min_length=1)
    system: Leaves = []
    max_tokens: TokenLimit = Field(None, ge=0)
    stop_sequences: StopStrings = []
    tools: Items[dict[str, Any]] = []
    tool_choice: Choice = Choice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None
    thread: Thread = Thread()
    resumption: Resumption = Resumption()
    chat_template_kwargs: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] = "disabled"

    def translate(self) -> Request:
        self._refuse_state()
        toolbox = Toolbox(list(map(_own_tool, self.tools)))
        history = replay(self._system(), self.messages, toolbox)
        efforts = [self.output_config.effort, *(turn.output_config.effort for turn in self.messages)]
        wanted = 0 if self.thinking.type == "disabled" else self.thinking.budget_tokens
        effort = next(filter(None, reversed(efforts)), None)
        budget, variables = reasoning_controls(effort, wanted, self.chat_template_kwargs)
        messages = history.messages()
        last = messages[-1]
        if last.role == "assistant" and len(messages) > 1 and not (any(last.parts) or last.tool_calls):
            messages = messages[:-1]
        is_prefill = last.role == "assistant" and last.text and not last.tool_calls
        chat = Chat(
            messages,
            toolbox.functions,
            "continue" if is_prefill else "reply",
            variables,
            tool_choice=self.tool_choice.translate(toolbox.functions),
            truncate=self.truncation == "auto",
            notices=(*history.notices, *toolbox.notices),
        )
        options = self._options(
            max_tokens=self.max_tokens, stop=self.stop_sequences, output_format=self._format(), reasoning_budget=budget
        )
        return Request(chat, options)

    def _refuse_state(self) -> None:
        if self.thread.type != "create" or self.thread.previous_message_id:
            reason = "This server keeps no threads. Leave 'thread' out, and send the whole conversation in 'messages'."
            raise ThreadNotFound(reason, "thread")
        if self.resumption.token:
            reason = "This server keeps no paused turns. Leave resumption.token out, and send the reply so far."
            raise Unsupported(reason, "resumption")

    def _system(self) -> list[Piece]:
        pieces = pieces_of(self.system, "system")
        if pieces and isinstance(pieces[0], str) and pieces[0].startswith(_BILLING):
            pieces[0] = pieces[0].partition("\n")[2].lstrip()
        return pieces

    def _format(self) -> OutputFormat | None:
        if self.output_config.format:
            return self.output_config.format.translate("output_config.format")
        return self.output_format.translate("output_format") if self.output_format else None


class MessagesBody(CountTokensBody):
    max_tokens: TokenLimit = Field(ge=0)  # 0 only fills the cache
    compaction: Any = None

    def translate(self) -> Request:
        if self.compaction:
            raise Unsupported("This server does not compact. Ask for a summary in a message instead.", "compaction")
        return super().translate()
