"""The body of POST /v1/chat/completions."""

from functools import cached_property
from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.options import Effort
from manymodal.core.request import Chat, Request, Role, ToolChoice
from manymodal.dialects.body import Arguments, Fields, Items
from manymodal.dialects.content import ContentPart, PixelBounds, as_parts, translate_parts
from manymodal.dialects.custom_tools import as_arguments
from manymodal.dialects.generation import MAX_ALTERNATIVES, GenerationBody
from manymodal.dialects.history import Draft, History, Piece, Unseen
from manymodal.dialects.messages.blocks import Block, is_shown_as_text
from manymodal.dialects.reasoning import ReasoningOptions, reasoning_controls
from manymodal.dialects.toolbox import Toolbox
from manymodal.dialects.tools import openai_tool_choice

_ROLES: dict[str, Role] = {"developer": "system", "function": "tool"}
_TOOL_BLOCKS = ("tool_use", "tool_result")


class CalledFunction(Fields):
    name: str
    arguments: Arguments = "{}"


class CalledCustomTool(Fields):
    name: str
    input: str = ""


class MessageToolCall(Fields):
    id: str = ""
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    def add_to(self, draft: Draft, where: str) -> None:
        if self.custom:
            draft.call(self.id, self.custom.name, as_arguments(self.custom.input))
        elif self.function:
            draft.call(self.id, self.function.name, self.function.arguments)
        else:
            raise InvalidRequest(f"{where} needs a 'function' or a 'custom' field.", f"{where}.function")


class ChatPart(ContentPart):
    """Clients that speak both APIs leave Anthropic's blocks in a chat's history."""

    block: Block | None = None

    @model_validator(mode="before")
    @classmethod
    def _set_block_aside(cls, data: Any) -> Any:
        kind = data.get("type") if isinstance(data, dict) else None
        if not isinstance(kind, str):
            return data
        has_source = kind in ("image", "document") and isinstance(data.get("source"), dict)
        is_block = has_source or kind in _TOOL_BLOCKS or is_shown_as_text(kind)
        return {"type": kind, "block": data} if is_block else data

    def translate(self, where: str, request_bounds: PixelBounds) -> list[Piece]:
        if not self.block:
            return super().translate(where, request_bounds)
        return [] if self.type in _TOOL_BLOCKS else self.block.pieces(where)  # their message reads those


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[ChatPart] | None, BeforeValidator(as_parts)] = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: Items[MessageToolCall] = []
    tool_call_id: str | None = None
    prefix: bool = False
    function_call: CalledFunction | None = None
    audio: Any = None

    def add_to(self, history: History, where: str, bounds: PixelBounds) -> None:
        if self.audio and self.role != "assistant":
            raise Unsupported(f"{where}.audio is not supported here.", f"{where}.audio")
        if self.content is None and self.role not in ("assistant", "tool", "function"):
            raise InvalidRequest(f"{where}.content is required in a {self.role} message.", f"{where}.content")
        calls = [*self.tool_calls, *([MessageToolCall(function=self.function_call)] if self.function_call else [])]
        uses = [] if calls else self._blocks("tool_use", where)  # a client that sends both sends each call twice
        if (calls or uses) and self.role != "assistant":
            raise InvalidRequest(f"{where}: only an assistant message can call a tool.", where)
        results = self._blocks("tool_result", where)
        for place, block in results:
            block.add_result(history, place)
        if results and len(results) == len(self.content or ()) and self.role != "assistant":
            return
        draft = history.add(_ROLES.get(self.role, cast(Role, self.role)), call_id=self.tool_call_id)
        draft.name = self.name
        thoughts = draft.thoughts if self.role == "assistant" else None
        draft.pieces = translate_parts(self.content or [], f"{where}.content", bounds, thoughts)
        if stated := self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else None):
            draft.thoughts = [stated]  # a client that sends both sends the same thought twice
        if self.audio and not any(draft.pieces):
            transcript = self.audio.get("transcript") if isinstance(self.audio, dict) else None
            draft.pieces = [transcript if isinstance(transcript, str) else Unseen("a spoken reply", f"{where}.audio")]
        if self.refusal:
            draft.pieces.append(self.refusal)
        for index, call in enumerate(calls):
            call.add_to(draft, f"{where}.tool_calls[{index}]")
        for place, block in uses:
            block.add_call(draft, place)

    def _blocks(self, kind: str, where: str) -> list[tuple[str, Block]]:
        parts = enumerate(self.content or ())
        return [(f"{where}.content[{index}]", part.block) for index, part in parts if part.block and part.type == kind]


class ProcessorOptions(PixelBounds):
    model_config = ConfigDict(extra="forbid")


class ChatBody(GenerationBody, PixelBounds):
    messages: Items[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tools: Items[dict[str, Any]] = []  # kept as sent: the template prints them, key order and all
    tool_choice: str | dict[str, Any] = "auto"
    functions: Items[dict[str, Any]] = []
    function_call: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    enable_thinking: bool | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    truncation: Literal["auto", "disabled"] = "disabled"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    platform: Any = None
    format: Any = None

    def translate(self) -> list[Request]:
        if self.token_limit == 0:
            name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
            raise InvalidRequest(f"{name} must be at least 1 in a chat.", name)
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs 'logprobs': true.", "top_logprobs")
        effort = "none" if self.enable_thinking is False else self.reasoning_effort or self.reasoning.effort
        switch = {"enable_thinking": True} if self.enable_thinking and effort != "none" else {}
        budget, variables = reasoning_controls(effort, self.thinking_token_budget, switch | self.chat_template_kwargs)
        logprobs = self.top_logprobs if self.logprobs else None
        options = self._choice_options(max_tokens=self.token_limit, logprobs=logprobs, reasoning_budget=budget)
        bounds = self.mm_processor_kwargs.over(self)
        history = History()
        for index, message in enumerate(self.messages):
            message.add_to(history, f"messages[{index}]", bounds)
        fields = self.model_dump(include={"platform", "format"}, exclude_none=True)
        chat = Chat(
            history.messages(),
            self.toolbox.functions,
            self._ending(),
            variables,
            fields,
            self._tools_param,
            self._tool_choice(),
            self.truncation == "auto",
            (*history.notices, *self.toolbox.notices),
        )
        return [Request(chat, options)]

    @cached_property
    def toolbox(self) -> Toolbox:
        legacy = ({"type": "function", "function": function} for function in self.functions)
        return Toolbox([*self.tools, *legacy], self._tools_param)

    @property
    def _tools_param(self) -> str:
        return "functions" if self.uses_functions else "tools"

    @property
    def uses_functions(self) -> bool:
        return bool(self.functions) and not self.tools

    def _ending(self) -> Literal["reply", "continue", "none"]:
        last = self.messages[-1]
        if not (self.continue_final_message or last.prefix):
            return "reply" if self.add_generation_prompt else "none"
        if last.role != "assistant" or last.tool_calls:
            param = "continue_final_message" if self.continue_final_message else "messages"
            raise InvalidRequest("Only an assistant message without tool calls can be continued.", param)
        return "continue"

    def _tool_choice(self) -> ToolChoice:
        param = "tool_choice" if self.function_call == "auto" else "function_call"
        parallel = self.parallel_tool_calls and not self.uses_functions  # a legacy reply has room for one call
        tools, shown_name = self.toolbox.functions, self.toolbox.shown_name
        return openai_tool_choice(tools, getattr(self, param), shown_name, parallel=parallel, param=param)
