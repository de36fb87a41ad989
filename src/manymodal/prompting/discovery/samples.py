"""The sample conversations, whose words can be found again in whatever a template makes of them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jinja2 import TemplateSyntaxError

from manymodal.core.errors import LoadError
from manymodal.core.request import Chat, Message, ToolCall
from manymodal.prompting.rendering import Renderer

QUESTION, ANSWER, REASONING, RESULT = "probe_question", "probe_answer", "probe_thought", "probe_result"
NAMES, CALL_IDS = ("probe_first", "probe_second"), ("probeIdAa", "probeIdBb")
THINKING_ON: dict[str, Any] = {"enable_thinking": True, "thinking": True}

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
TOOLS = tuple(
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
)
ASKED, ASKED_AGAIN = Message("user", (QUESTION,)), Message("user", ("probe_next",))
ANSWERED = Message("assistant", (ANSWER,))
RESULTS = tuple(Message("tool", (RESULT,), tool_call_id=call_id) for call_id in CALL_IDS)

Ending = Literal["reply", "none"]


def calling(*arguments: Mapping[str, Any], text: str = "", reasoning: str | None = None) -> Message:
    calls = map(ToolCall, CALL_IDS, NAMES, map(json.dumps, arguments))
    return Message("assistant", (text,), reasoning=reasoning, tool_calls=tuple(calls))


def probe(renderer: Renderer, chat: Chat) -> str:
    """Empty if the template refuses."""
    try:
        return renderer.render(chat)
    except TemplateSyntaxError as error:
        raise LoadError(f"The chat template has a syntax error on line {error.lineno}: {error.message}") from error
    except Exception:
        return ""


def after_question(
    renderer: Renderer, *messages: Message, tools: Sequence[Any] = (), ending: Ending = "none", **variables: Any
) -> str:
    """What the template writes after the user's words, for the messages that follow them."""
    _, found, rest = probe(renderer, Chat((ASKED, *messages), tuple(tools), ending, variables)).rpartition(QUESTION)
    return rest if found else ""
