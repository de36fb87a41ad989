"""Reshapes calls and results, in place and in order, into turns that a template renders whole."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from manymodal.core.request import Message, Part
from manymodal.prompting.control_tokens import Verbatim

# For a template that wants the assistant to speak between a result and the user.
_ACKNOWLEDGEMENT = Message("assistant", ("OK.",))
_SEE_BELOW, _FROM_THE_TOOL = "The result is in the next message.", "The tool returned this:"


@dataclass(frozen=True)
class ToolTurnRules:
    """What a template renders faithfully."""

    parallel_calls: bool = True
    shows_text: bool = True  # in a turn with calls
    text_precedes_calls: bool = True  # even beside reasoning
    text_in_own_turn: bool = True  # before the one with the calls
    shows_reasoning: bool = False
    user_after_result: bool = True
    result_without_call: bool = True


def results_in_call_order(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Few prompts show call ids, so only its place ties a result to its call."""
    ordered: list[Message] = []
    for _, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        places = {call.id: index for index, call in enumerate(ordered[-1].tool_calls)} if ordered else {}
        ordered += sorted(run, key=lambda message: places.get(message.tool_call_id or "", len(places)))
    return tuple(ordered)


def start_of_tool_loop(messages: Sequence[Message]) -> int:
    """Templates keep reasoning only from here on, which is after the user's last words."""
    return max((index + 1 for index, message in enumerate(messages) if message.role == "user"), default=0)


def results_as_user_turn(results: Sequence[Message]) -> Message:
    parts: list[Part] = []
    for message in results:
        parts += [Verbatim("\n" * bool(parts) + "<tool_response>\n"), *message.parts, Verbatim("\n</tool_response>")]
    return Message("user", tuple(parts))


def with_media_after_results(messages: Sequence[Message]) -> list[Message]:
    """Such as a tool's screenshot, in a user turn, for a template that shows only a result's text."""
    turns: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if are_results and (media := [part for result in run for part in result.media]):
            run = [replace(result, parts=(result.text or _SEE_BELOW,)) if result.media else result for result in run]
            run.append(Message("user", (_FROM_THE_TOOL, *media)))
        turns += run
    return turns


def fit_tool_turns(messages: Sequence[Message], rules: ToolTurnRules) -> list[Message]:
    turns: list[Message] = []
    loop_start = start_of_tool_loop(messages)
    for are_results, run in itertools.groupby(enumerate(messages), lambda item: item[1].role == "tool"):
        if are_results:
            _add_results(turns, [message for _, message in run], rules)
            continue
        for index, message in run:
            if turns and turns[-1].role == "tool" and message.role != "assistant" and not rules.user_after_result:
                turns.append(_ACKNOWLEDGEMENT)
            turns += _with_text_shown(message, rules, in_loop=index >= loop_start) if message.tool_calls else [message]
    return turns if rules.parallel_calls else list(_one_call_a_turn(turns))


def _add_results(turns: list[Message], results: list[Message], rules: ToolTurnRules) -> None:
    is_asked_for = bool(turns and turns[-1].tool_calls)
    turns += results if is_asked_for or rules.result_without_call else [results_as_user_turn(results)]


def _with_text_shown(message: Message, rules: ToolTurnRules, *, in_loop: bool) -> list[Message]:
    if rules.text_precedes_calls or not message.text.strip():
        return [message]
    if rules.shows_reasoning and in_loop:
        return [replace(message, parts=(), reasoning="\n\n".join(filter(None, [message.reasoning, message.text])))]
    if rules.shows_text or not rules.text_in_own_turn:
        return [replace(message, reasoning=None)]
    return [replace(message, tool_calls=()), replace(message, parts=(), reasoning=None)]


def _one_call_a_turn(turns: list[Message]) -> Iterator[Message]:
    """Each call is followed by its own result."""
    waiting: list[Message] = []
    for index, turn in enumerate(turns):
        if len(turn.tool_calls) > 1:
            first, *others = turn.tool_calls
            yield from waiting
            waiting = [Message("assistant", (), tool_calls=(call,)) for call in others]
            yield replace(turn, tool_calls=(first,))
            continue
        if turn.role != "tool":
            yield from waiting
            waiting = []
        elif waiting and (turns[index - 1].role == "tool" or _answers(turn, waiting)):
            places = [place for place, asked in enumerate(waiting) if _answers(turn, [asked])]
            count = places[0] + 1 if places else 1
            yield from waiting[:count]
            del waiting[:count]
        yield turn
    yield from waiting


def _answers(result: Message, calls: list[Message]) -> bool:
    return bool(result.tool_call_id) and any(turn.tool_calls[0].id == result.tool_call_id for turn in calls)
