"""Shows a model its tools, past calls and results: by its template as far as that knows them, and else as text."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from manymodal.core.call_syntax import CallSyntax
from manymodal.core.notices import Notice
from manymodal.core.reply_structure import ReasoningMarkers
from manymodal.core.request import Chat, Message, Part, ToolCall
from manymodal.parsing.calls.known import FALLBACK
from manymodal.parsing.calls.writer import write_calls
from manymodal.prompting.chat_template import ChatTemplate
from manymodal.prompting.control_tokens import Verbatim
from manymodal.prompting.discovery.tool_support import ToolSupport
from manymodal.prompting.tool_turns import (
    fit_tool_turns,
    results_as_user_turn,
    start_of_tool_loop,
    with_media_after_results,
)

Escape = Callable[[str], str]

_EXAMPLE = ToolCall("", "tool name", '{"parameter": "value"}')
_HOW_TO_CALL = "\n\nTo call one, write this and wait for its result:\n"
_HOW_TO_ANSWER = "\n\nOnce you have a tool's result, answer from it. Make another call only if you need something more."
_AFTER_RESULTS = "Unless more steps are needed, answer my question from this result, in plain words."


def with_tools(chat: Chat, template: ChatTemplate | None, escape: Escape) -> Chat:
    support = template.tool_support if template else ToolSupport()
    syntax = support.syntax or FALLBACK
    printed = template.printable_tools(chat) if template and support.shows_tools and chat.tools else ()
    has_history = bool(printed) or not support.needs_tools
    messages: Sequence[Message] = chat.messages
    notices = chat.notices

    if support.shows_results and has_history and not support.shows_media_in_results:
        messages = with_media_after_results(messages)
    if support.shows_calls and has_history:
        messages = fit_tool_turns(messages, support.turns)
        if not support.turns.shows_text and any(message.tool_calls and message.text.strip() for message in messages):
            notices += (Notice("unseen", "text beside tool_calls"),)
    elif support.skips_calls and printed:
        notices += (Notice("unseen", "tool_calls"),) * any(message.tool_calls for message in messages)
    else:
        messages = _with_calls_as_text(messages, syntax, template.inline_reasoning if template else None, escape)
    if not (support.shows_results and has_history):
        messages = _with_results_as_text(messages, results_as_user_turn if support.syntax else _results_in_words)
    if chat.tools and not printed:
        default = template.default_system(chat) if template and messages[0].role != "system" else ""
        messages = _with_instruction(messages, _instruction(chat.tools, syntax), default)
    return replace(chat, messages=tuple(messages), tools=printed, notices=notices)


def _instruction(tools: Sequence[Mapping[str, Any]], syntax: CallSyntax) -> tuple[Part, ...]:
    lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return "You can use these tools:\n", lines, _HOW_TO_CALL, Verbatim(write_calls(syntax, [_EXAMPLE])), _HOW_TO_ANSWER


def _with_instruction(messages: Sequence[Message], instruction: Sequence[Part], default_system: str) -> list[Message]:
    first, *others = messages
    if first.role == "system":
        return [replace(first, parts=(*first.parts, "\n\n", *instruction)), *others]
    opening = (Verbatim(default_system), "\n\n") if default_system else ()
    return [Message("system", (*opening, *instruction)), *messages]


def _results_in_words(results: Sequence[Message]) -> Message:
    """A model that was not trained on tools takes a result in tags as a cue to copy it, or to repeat its call."""
    parts = (part for result in results for part in ("The tool returned:\n", *result.parts, "\n\n"))
    return Message("user", (*parts, _AFTER_RESULTS))


def _with_results_as_text(messages: Sequence[Message], as_turn: Callable[[list[Message]], Message]) -> list[Message]:
    turns: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        turns += [as_turn(run)] if are_results else run
    return turns


def _with_calls_as_text(
    messages: Sequence[Message], syntax: CallSyntax, reasoning: ReasoningMarkers | None, escape: Escape
) -> list[Message]:
    turns, loop_start = [], start_of_tool_loop(messages)
    for index, message in enumerate(messages):
        if message.tool_calls:
            calls = [replace(c, name=escape(c.name), arguments=escape(c.arguments)) for c in message.tool_calls]
            parts = (*message.parts, Verbatim("\n" * bool(message.text) + write_calls(syntax, calls)))
            if reasoning and message.reasoning and index >= loop_start:
                thought = f"{reasoning.opener}\n{escape(message.reasoning)}\n{reasoning.closer}{reasoning.gap}"
                message, parts = replace(message, reasoning=None), (Verbatim(thought), *parts)
            message = replace(message, parts=parts, tool_calls=())
        turns.append(message)
    return turns
