"""The body of POST /v1/chat/completions."""

from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator, ConfigDict, Field

from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.request import Chat, Message, Request, Role, ToolCall, ToolChoice
from manymodal.dialects.body import Arguments, Fields, Items
from manymodal.dialects.content import ContentPart, PixelBounds, as_parts, check_media_count
from manymodal.dialects.generation import MAX_ALTERNATIVES, GenerationBody
from manymodal.dialects.reasoning import Effort, ReasoningOptions, reasoning_controls
from manymodal.dialects.tools import checked_tools, openai_tool_choice

_ROLES: dict[str, Role] = {"developer": "system", "function": "tool"}


class CalledFunction(Fields):
    name: str
    arguments: Arguments = "{}"


class MessageToolCall(Fields):
    id: str = ""
    function: CalledFunction


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[ContentPart] | None, BeforeValidator(as_parts)] = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: Items[MessageToolCall] = []
    tool_call_id: str | None = None
    prefix: bool = False
    function_call: CalledFunction | None = None
    audio: Any = None

    def translate(self, where: str, bounds: PixelBounds) -> Message:
        if self.audio:
            raise Unsupported(f"{where}.audio is not supported here.", f"{where}.audio")
        if self.content is None and self.role not in ("assistant", "function"):
            raise InvalidRequest(f"{where}.content is required in a {self.role} message.", f"{where}.content")
        calls = [*self.tool_calls, *([MessageToolCall(function=self.function_call)] if self.function_call else [])]
        if calls and self.role != "assistant":
            raise InvalidRequest(f"{where}: only an assistant message can call a tool.", where)
        parts = [part.translate(f"{where}.content[{index}]", bounds) for index, part in enumerate(self.content or [])]
        return Message(
            role=_ROLES.get(self.role, cast(Role, self.role)),
            parts=(*parts, self.refusal) if self.refusal else tuple(parts),
            name=self.name,
            reasoning=self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else None),
            tool_calls=tuple(ToolCall(call.id, call.function.name, call.function.arguments) for call in calls),
            tool_call_id=self.tool_call_id,
        )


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
    enable_thinking: bool = True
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
        effort = (self.reasoning_effort or self.reasoning.effort) if self.enable_thinking else "none"
        budget, variables = reasoning_controls(effort, self.thinking_token_budget, self.chat_template_kwargs)
        logprobs = self.top_logprobs if self.logprobs else None
        options = self._choice_options(max_tokens=self.token_limit, logprobs=logprobs, reasoning_budget=budget)
        bounds = self.mm_processor_kwargs.over(self)
        messages = tuple(message.translate(f"messages[{index}]", bounds) for index, message in enumerate(self.messages))
        fields = self.model_dump(include={"platform", "format"}, exclude_none=True)
        param = "functions" if self.uses_functions else "tools"
        tools = checked_tools([*self.tools, *({"type": "function", "function": f} for f in self.functions)], param)
        choice = self._tool_choice(tools)
        chat = Chat(messages, tools, self._ending(), variables, fields, param, choice, self.truncation == "auto")
        check_media_count(chat)
        return [Request(chat, options)]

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

    def _tool_choice(self, tools: tuple[dict[str, Any], ...]) -> ToolChoice:
        param = "tool_choice" if self.function_call == "auto" else "function_call"
        parallel = self.parallel_tool_calls and not self.uses_functions  # a legacy reply has room for one call
        return openai_tool_choice(tools, getattr(self, param), parallel=parallel, param=param)
