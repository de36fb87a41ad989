"""The body of POST /v1/chat/completions."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.request import Chat, ImagePart, Message, Part, Request, ToolCall
from manymodal.dialects.body import Fields
from manymodal.dialects.generation import MAX_ALTERNATIVES, GenerationBody


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ContentPart(Fields):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(lambda x: {"url": x} if isinstance(x, str) else x)] = None

    def translate(self, where: str) -> Part:
        if self.type not in ("text", "refusal", "image_url"):
            raise Unsupported(f"{where} has type '{self.type[:40]}'. The types served are text and image_url.", where)
        value = getattr(self, self.type)
        if value is None:
            raise InvalidRequest(f"{where} has type '{self.type}' but no '{self.type}' field.", where)
        return value if isinstance(value, str) else ImagePart(value.url, where, low_detail=value.detail == "low")


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of parts")
    parts = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


class CalledFunction(Fields):
    name: str
    arguments: Annotated[str, BeforeValidator(lambda x: json.dumps(x) if isinstance(x, dict) else x)] = "{}"


class MessageToolCall(Fields):
    id: str = ""
    function: CalledFunction


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart] | None, BeforeValidator(_as_parts)] = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageToolCall] = []
    tool_call_id: str | None = None
    prefix: bool = False
    function_call: Any = None
    audio: Any = None

    def translate(self, where: str) -> Message:
        for name in ("function_call", "audio"):
            if getattr(self, name):
                raise Unsupported(f"{where}.{name} is not supported here.", f"{where}.{name}")
        if self.content is None and self.role != "assistant":
            raise InvalidRequest(f"{where}.content is required in a {self.role} message.", f"{where}.content")
        if self.tool_calls and self.role != "assistant":
            raise InvalidRequest(f"{where}: only an assistant message can have tool_calls.", f"{where}.tool_calls")
        parts = [part.translate(f"{where}.content[{index}]") for index, part in enumerate(self.content or [])]
        return Message(
            role="system" if self.role == "developer" else self.role,
            parts=(*parts, self.refusal) if self.refusal else tuple(parts),
            name=self.name,
            reasoning=self.reasoning_content,
            tool_calls=tuple(
                ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls
            ),
            tool_call_id=self.tool_call_id,
        )


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tools: list[dict[str, Any]] = []  # kept as sent: the template prints them, key order and all
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def translate(self) -> list[Request]:
        if self.token_limit == 0:
            name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
            raise InvalidRequest(f"{name} must be at least 1 in a chat.", name)
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs 'logprobs': true.", "top_logprobs")
        options = self._options(max_tokens=self.token_limit, logprobs=self.top_logprobs if self.logprobs else None)
        messages = tuple(message.translate(f"messages[{index}]") for index, message in enumerate(self.messages))
        return [Request(Chat(messages, self._offered_tools(), self._ending(), self.chat_template_kwargs), options)]

    def _ending(self) -> Literal["reply", "continue", "none"]:
        last = self.messages[-1]
        if not (self.continue_final_message or last.prefix):
            return "reply" if self.add_generation_prompt else "none"
        if last.role != "assistant" or last.tool_calls:
            param = "continue_final_message" if self.continue_final_message else "messages"
            raise InvalidRequest("Only an assistant message without tool calls can be continued.", param)
        return "continue"

    def _offered_tools(self) -> tuple[dict[str, Any], ...]:
        if self.tool_choice not in ("auto", "none"):
            raise Unsupported("tool_choice can be 'auto' or 'none': a call cannot be enforced.", "tool_choice")
        if self.tool_choice == "none":
            return ()
        for index, tool in enumerate(self.tools):
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise InvalidRequest(f"tools[{index}] must have a 'function' with a 'name'.", "tools")
            if function.get("strict"):
                raise Unsupported(f"tools[{index}] is strict, and a schema cannot be enforced.", "tools")
        if self.tools and not self.parallel_tool_calls:
            raise Unsupported("A limit of one tool call cannot be enforced.", "parallel_tool_calls")
        return tuple(self.tools)
