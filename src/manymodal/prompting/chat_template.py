"""Renders a chat with the checkpoint's own template, in transformers' Jinja sandbox."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jinja2 import TemplateSyntaxError
from pydantic_core import from_json
from transformers.utils.chat_template_utils import render_jinja_template

from manymodal.core.errors import InvalidRequest, LoadError
from manymodal.core.events import CallArguments, Usage
from manymodal.core.reply_structure import ReplyStructure
from manymodal.core.request import Chat, Message, Part, Role, ToolCall
from manymodal.parsing.calls.reader import DEEPSEEK, TAGGED, ReplyReader
from manymodal.parsing.calls.syntax import CallSyntax
from manymodal.prompting.control_tokens import ControlTokens
from manymodal.prompting.turns import TurnRules, fit_turns
from manymodal.tokenizing.tokenizer import Tokenizer

_RESERVED_VARIABLES = {"messages", *inspect.signature(render_jinja_template).parameters}

_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_declared",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}},
    },
}
_PROBE_TOOL_USE = (
    Message("user", ("Hello",)),
    Message("assistant", (), tool_calls=(ToolCall("call12345", "probe_called", '{"x": "y"}'),)),
    Message("tool", ("probe_result",), name="tool", tool_call_id="call12345"),
)


def _parsed_arguments(arguments: str) -> Any:
    """Templates encode arguments themselves. Cut-off ones stay text, as clients replay them every turn."""
    try:
        parsed = from_json(arguments or "{}")  # it refuses deep nesting and half a surrogate pair
    except ValueError:
        return arguments
    return parsed if isinstance(parsed, dict) else arguments


class ChatTemplate:
    """Templates fail, or drop turns in silence, on shapes they do not expect. Probes at load find out which."""

    def __init__(
        self, sources: dict[str, str], tokenizer: Tokenizer, controls: ControlTokens, *, takes_media: bool
    ) -> None:
        self.source = sources.get("default") or next(iter(sources.values()))
        self._tool_source = sources.get("tool_use", self.source)
        self._special_tokens = tokenizer.pretrained.special_tokens_map
        self._controls = controls

        self._content_as_parts = takes_media
        if not self._keeps("user"):
            self._content_as_parts = not takes_media
        self._rules = TurnRules(
            leading_system=self._keeps("system", "user", in_order=False),
            later_system=self._keeps("system", "system", "user", "system", "user", "assistant", "system", "user"),
            repeated_roles=self._keeps("user", "user", "assistant", "assistant", "user"),
            leading_assistant=self._keeps("assistant", "user"),
        )
        self.call_syntax = self._find_call_syntax()

    def render(self, chat: Chat) -> str:
        """The prompt with the client's text escaped, for `ControlTokens.encode`."""
        self._refuse_reserved_variables(chat)
        try:
            return self._render(replace(chat, messages=tuple(fit_turns(chat.messages, self._rules))))
        except Exception as error:
            reason = self._controls.unescape(str(error))[:300]
            raise InvalidRequest(f"The model's chat template refused these messages: {reason}", "messages") from error

    def _refuse_reserved_variables(self, chat: Chat) -> None:
        if reserved := sorted(chat.template_variables.keys() & {*_RESERVED_VARIABLES, *self._special_tokens}):
            raise InvalidRequest(f"chat_template_kwargs cannot set '{reserved[0]}'.", "chat_template_kwargs")

    def _find_call_syntax(self) -> CallSyntax | None:
        """None unless the template shows tools and results, and writes calls in a way that we can read back."""
        history = self._probe(Chat(_PROBE_TOOL_USE))
        if "probe_result" in history and "probe_declared" in self._probe(Chat(_PROBE_TOOL_USE[:1], (_PROBE_TOOL,))):
            for syntax in (TAGGED, DEEPSEEK):
                reader = ReplyReader(ReplyStructure("none", syntax.name, frozenset({"probe_called"})))
                if CallArguments('{"x": "y"}', Usage(), True) in reader.feed(history, Usage(), final=True):
                    return syntax
        return None

    def _probe(self, chat: Chat) -> str:
        try:
            return self._render(chat)
        except TemplateSyntaxError as error:
            raise LoadError(f"The chat template has a syntax error on line {error.lineno}: {error.message}") from error
        except Exception:
            return ""

    def _keeps(self, *roles: Role, in_order: bool = True) -> bool:
        texts = [f"probe{index}text" for index in range(len(roles))]
        rendered = self._probe(Chat(tuple(Message(role, (text,)) for role, text in zip(roles, texts, strict=True))))
        places = [rendered.find(text) for text in texts]
        printed_a_list = "'type': 'text'" in rendered
        return -1 not in places and not printed_a_list and (places == sorted(places) or not in_order)

    def _render(self, chat: Chat) -> str:
        escape = self._controls.escape
        rendered, _ = render_jinja_template(
            conversations=[[self._turn(message) for message in chat.messages]],
            tools=escape(chat.tools) or None,
            chat_template=self._tool_source if chat.involves_tools else self.source,
            add_generation_prompt=chat.ending == "reply",
            continue_final_message=chat.ending == "continue",
            **self._special_tokens,
            **escape(dict(chat.template_variables)),
        )
        return rendered[0]

    def _turn(self, message: Message) -> dict[str, Any]:
        escape = self._controls.escape
        escape_text = self._controls.escape_reply if message.role == "assistant" else escape
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": _parsed_arguments(c.arguments)}}
            for c in message.tool_calls
        ]
        extras = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id,
        }
        turn = {"role": message.role, "content": self._content(message.parts or ("",), escape_text)}
        return turn | escape({key: value for key, value in extras.items() if value})

    def _content(self, parts: Sequence[Part], escape: Callable[[str], str]) -> str | list[dict[str, str]]:
        content: list[dict[str, str]] = []
        # Neighbouring texts are joined first, so that a control token cannot be sent in halves.
        for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                content.append({"type": "text", "text": escape("".join(map(str, run)))})
            else:
                content += [{"type": part.kind} for part in run if not isinstance(part, str)]
        if self._content_as_parts or any(part["type"] != "text" for part in content):
            return content
        return content[0]["text"]
