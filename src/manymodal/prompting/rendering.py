"""Hands a chat to a template, in transformers' Jinja sandbox, with messages in the shape that the template wants."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic_core import from_json
from transformers.utils.chat_template_utils import render_jinja_template

from manymodal.core.request import Chat, Message, Part, ToolCall
from manymodal.parsing.calls.json_text import dump_value
from manymodal.prompting.control_tokens import ControlTokens, Verbatim

THINKING_PART = "a part of the content"


@dataclass(frozen=True)
class MessageShape:
    content_as_parts: bool = False
    results_as_parts: bool = False
    system_as_text: bool = False  # even where other turns are parts
    reasoning_field: str = "reasoning_content"
    needs_reasoning: bool = False  # in every assistant turn, even if empty
    needs_tool_list: bool = False  # even an empty one
    tools_in_system_turn: bool = False  # as JSON text in its `tools` field, rather than in the variable
    arguments: Literal["object", "json text", "object of strings"] = "object"
    takes_broken_arguments: bool = True  # as text, where it otherwise takes an object
    content_beside_calls: str | None = ""  # when there is none
    call_ids: Literal["any", "nine characters", "function and index"] = "any"
    names_results: bool = False


@dataclass(frozen=True)
class Renderer:
    source: str
    tool_source: str
    special_tokens: Mapping[str, Any]
    controls: ControlTokens
    shape: MessageShape = MessageShape()

    def shaped(self, **changes: Any) -> "Renderer":
        return replace(self, shape=replace(self.shape, **changes))

    def render(self, chat: Chat) -> str:
        """The prompt with the client's text escaped, for `ControlTokens.encode`."""
        escape = self.controls.escape
        turns, tools = list(map(self._turn, self._linked(chat.messages))), escape(chat.tools)
        if tools and self.shape.tools_in_system_turn:
            if turns[0]["role"] != "system":
                turns.insert(0, self._turn(Message("system", ())))
            turns[0]["tools"] = dump_value([tool["function"] for tool in tools])
        rendered, _ = render_jinja_template(
            conversations=[turns],
            tools=tools if tools or self.shape.needs_tool_list else None,
            chat_template=self.tool_source if chat.involves_tools else self.source,
            add_generation_prompt=chat.ending == "reply",
            continue_final_message=chat.ending == "continue",
            **self.special_tokens,
            **escape(dict(chat.template_variables)),
        )
        return rendered[0]

    def _linked(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Each call with an id that the template takes, and each result with its call's."""
        numbers = itertools.count()
        unanswered: list[tuple[str, ToolCall]] = []
        for message in messages:
            if message.tool_calls:
                unanswered = [(c.id, replace(c, id=self._call_id(c, next(numbers)))) for c in message.tool_calls]
                message = replace(message, tool_calls=tuple(call for _, call in unanswered))
            elif message.role == "tool" and unanswered:
                place = next((i for i, (sent, _) in enumerate(unanswered) if sent == message.tool_call_id), 0)
                _, call = unanswered.pop(place)
                name = message.name or (call.name if self.shape.names_results else None)
                message = replace(message, tool_call_id=call.id, name=name)
            yield message

    def _call_id(self, call: ToolCall, number: int) -> str:
        if self.shape.call_ids == "function and index":
            return f"functions.{call.name}:{number}"
        if call.id and (self.shape.call_ids == "any" or (len(call.id) == 9 and call.id.isalnum())):
            return call.id
        return hashlib.sha256(f"{number} {call.id}".encode()).hexdigest()[:9]

    def _turn(self, message: Message) -> dict[str, Any]:
        shape, escape = self.shape, self.controls.escape
        as_parts = shape.results_as_parts if message.role == "tool" else shape.content_as_parts
        as_parts = as_parts and not (message.role == "system" and shape.system_as_text)
        parts = self._parts(
            message.parts or ("",), self.controls.escape_reply if message.role == "assistant" else escape
        )
        extras = {"name": message.name, "tool_calls": list(map(self._call, message.tool_calls))}
        extras["tool_call_id"] = message.tool_call_id
        if shape.reasoning_field != THINKING_PART:
            extras[shape.reasoning_field] = message.reasoning
        elif message.reasoning:
            parts.insert(0, {"type": "thinking", "thinking": escape(message.reasoning)})
        content: Any = parts if as_parts or any(part["type"] != "text" for part in parts) else parts[0]["text"]
        if message.tool_calls and content == "":
            content = shape.content_beside_calls
        turn = {"role": message.role, "content": content}
        if shape.needs_reasoning and message.role == "assistant":
            turn[shape.reasoning_field] = ""
        return turn | escape({k: value for k, value in extras.items() if value})

    def _parts(self, parts: Sequence[Part], escape: Callable[[str], str]) -> list[dict[str, str]]:
        content: list[dict[str, str]] = []
        for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
            if not is_text:
                content += [{"type": part.kind} for part in run if not isinstance(part, str)]
                continue
            # Neighbouring texts are joined first, so that a control token cannot be sent in halves.
            texts = itertools.groupby(run, lambda part: isinstance(part, Verbatim))
            joined = [(str if is_ours else escape)("".join(map(str, pieces))) for is_ours, pieces in texts]
            content.append({"type": "text", "text": "".join(joined)})
        return content

    def _call(self, call: ToolCall) -> dict[str, Any]:
        function = {"name": call.name, "arguments": self._arguments(call.arguments or "{}")}
        return {"id": call.id, "type": "function", "function": function}

    def _arguments(self, text: str) -> Any:
        """Clients replay cut-off arguments every turn, so those must be shown somehow."""
        if self.shape.arguments == "json text":
            return text
        if (arguments := _parsed(text)) is None:
            if self.shape.takes_broken_arguments:
                return text
            arguments = _parsed(text, allow_partial="trailing-strings") or {"arguments": text}
        if self.shape.arguments == "object of strings":
            return {key: value if isinstance(value, str) else dump_value(value) for key, value in arguments.items()}
        return arguments


def _parsed(text: str, allow_partial: Literal[False, "trailing-strings"] = False) -> dict[str, Any] | None:
    try:
        parsed = from_json(text, allow_partial=allow_partial)  # it refuses deep nesting and half a surrogate pair
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None
