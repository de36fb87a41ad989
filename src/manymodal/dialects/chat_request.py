"""The body of POST /v1/chat/completions."""

import json
from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator, ConfigDict, Field

from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.request import Chat, Message, Request, Role, ToolCall
from manymodal.dialects.body import Fields
from manymodal.dialects.content import ContentPart, PixelBounds, as_parts
from manymodal.dialects.generation import MAX_ALTERNATIVES, GenerationBody

MAX_MEDIA_PARTS = 64
_ROLES: dict[str, Role] = {"developer": "system", "function": "tool"}


class CalledFunction(Fields):
    name: str
    arguments: Annotated[str, BeforeValidator(lambda x: json.dumps(x) if isinstance(x, dict) else x)] = "{}"


class MessageToolCall(Fields):
    id: str = ""
    function: CalledFunction


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[ContentPart] | None, BeforeValidator(as_parts)] = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageToolCall] = []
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
            reasoning=self.reasoning_content,
            tool_calls=tuple(ToolCall(call.id, call.function.name, call.function.arguments) for call in calls),
            tool_call_id=self.tool_call_id,
        )


class ProcessorOptions(PixelBounds):
    model_config = ConfigDict(extra="forbid")


class ChatBody(GenerationBody, PixelBounds):
    messages: list[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tools: list[dict[str, Any]] = []  # kept as sent: the template prints them, key order and all
    tool_choice: str | dict[str, Any] = "auto"
    functions: list[dict[str, Any]] = []
    function_call: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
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
        options = self._options(max_tokens=self.token_limit, logprobs=self.top_logprobs if self.logprobs else None)
        bounds = self.mm_processor_kwargs.over(self)
        messages = tuple(message.translate(f"messages[{index}]", bounds) for index, message in enumerate(self.messages))
        fields = self.model_dump(include={"platform", "format"}, exclude_none=True)
        chat = Chat(
            messages, self._offered_tools(), self._ending(), self.chat_template_kwargs, fields, self._tools_param
        )
        if (count := len(chat.media)) > MAX_MEDIA_PARTS:
            raise InvalidRequest(f"The messages hold {count} media parts; the limit is {MAX_MEDIA_PARTS}.", "messages")
        return [Request(chat, options)]

    @property
    def _tools_param(self) -> str:
        return "functions" if self.functions and not self.tools else "tools"

    def _ending(self) -> Literal["reply", "continue", "none"]:
        last = self.messages[-1]
        if not (self.continue_final_message or last.prefix):
            return "reply" if self.add_generation_prompt else "none"
        if last.role != "assistant" or last.tool_calls:
            param = "continue_final_message" if self.continue_final_message else "messages"
            raise InvalidRequest("Only an assistant message without tool calls can be continued.", param)
        return "continue"

    def _offered_tools(self) -> tuple[dict[str, Any], ...]:
        for name in ("tool_choice", "function_call"):
            if getattr(self, name) not in ("auto", "none"):
                raise Unsupported(f"{name} can be 'auto' or 'none': a call cannot be enforced.", name)
        if "none" in (self.tool_choice, self.function_call):
            return ()
        tools = (*self.tools, *({"type": "function", "function": function} for function in self.functions))
        param = self._tools_param
        for index, tool in enumerate(tools):
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(
                function.get("name", function.get("name_for_model")), str
            ):
                raise InvalidRequest(f"{param}[{index}] must be a function with a 'name'.", param)
            if function.get("strict"):
                raise Unsupported(f"{param}[{index}] is strict, and a schema cannot be enforced.", param)
        if tools and not self.parallel_tool_calls:
            raise Unsupported("A limit of one tool call cannot be enforced.", "parallel_tool_calls")
        return tools
