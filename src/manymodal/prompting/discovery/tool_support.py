"""Finds how much of tool use a template knows: the tools, past calls, their results, and in which shapes."""

import itertools
import re
from dataclasses import dataclass, field, replace

from manymodal.core.call_syntax import CallSyntax
from manymodal.core.reply_structure import AnswerFrame, ReasoningMarkers
from manymodal.core.request import Chat, ImagePart, Message, ToolCall
from manymodal.parsing.calls.known import FALLBACK, guessed_between
from manymodal.prompting.discovery.calls import CallFinder
from manymodal.prompting.discovery.markers import Markers
from manymodal.prompting.discovery.samples import (
    ANSWER,
    ANSWERED,
    ASKED,
    ASKED_AGAIN,
    CALL_IDS,
    NAMES,
    REASONING,
    RESULT,
    RESULTS,
    THINKING_ON,
    TOOLS,
    after_question,
    calling,
    probe,
)
from manymodal.prompting.rendering import Renderer
from manymodal.prompting.tool_turns import ToolTurnRules

_CALL = calling({"x": "probe_argument", "z": 1})
_CALL_MARKERS = "(tool|function).?calls?"


@dataclass(frozen=True)
class ToolSupport:
    syntax: CallSyntax | None = None
    shows_tools: bool = False
    shows_calls: bool = False
    skips_calls: bool = False  # it shows tools and results as its makers meant, and leaves past calls out
    shows_results: bool = False
    shows_media_in_results: bool = False
    needs_tools: bool = False  # to show calls and results
    turns: ToolTurnRules = field(default_factory=ToolTurnRules)


def _history(renderer: Renderer, *messages: Message) -> str:
    return after_question(renderer, *messages, tools=TOOLS, ending="reply")


def _shows_call(renderer: Renderer) -> bool:
    """Its arguments, since a result may be shown with the name."""
    return "probe_argument" in _history(renderer, _CALL, RESULTS[0])


def call_shapes(renderer: Renderer) -> list[Renderer]:
    """Each way to hand it a call that makes the template show it, the usual way first."""
    found = []
    for arguments, content in itertools.product(("object", "json text", "object of strings"), ("", None)):
        shaped = renderer.shaped(arguments=arguments, content_beside_calls=content)
        if working := next(filter(_shows_call, (shaped, shaped.shaped(names_results=True))), None):
            found.append(_with_call_ids(working))
    return found


def _with_call_ids(renderer: Renderer) -> Renderer:
    shown = after_question(renderer, _CALL, tools=TOOLS)
    if NAMES[0] not in shown and CALL_IDS[0] in shown:
        return renderer.shaped(call_ids="function and index")
    with_long_id = replace(_CALL, tool_calls=(replace(_CALL.tool_calls[0], id="call_" + "0" * 24),))
    return renderer if _history(renderer, with_long_id, RESULTS[0]) else renderer.shaped(call_ids="nine characters")


def find_tool_support(
    renderer: Renderer, markers: Markers, reasoning: ReasoningMarkers | None, frame: AnswerFrame | None
) -> tuple[Renderer, ToolSupport]:
    """With no syntax, it supports nothing: half of its own prompt would contradict ours."""
    given = renderer
    if NAMES[0] not in probe(renderer, Chat((ASKED,), TOOLS)):
        renderer = renderer.shaped(tools_in_system_turn=True)
    if not (shows_tools := NAMES[0] in (prompt := probe(renderer, Chat((ASKED,), TOOLS)))):
        renderer, prompt = given, ""
    if shapes := call_shapes(renderer):
        renderer, syntax = _best([CallFinder(shaped, markers, reasoning, frame) for shaped in shapes])
    else:
        syntax = _guessed(markers, prompt)
    if not syntax:
        return given, ToolSupport()

    if RESULT not in _history(renderer, _CALL, RESULTS[0]):
        renderer = renderer.shaped(results_as_parts=True)
    broken = replace(_CALL, tool_calls=(ToolCall(CALL_IDS[0], NAMES[0], '{"probe_broken'),))
    renderer = renderer.shaped(takes_broken_arguments="probe_broken" in _history(renderer, broken, RESULTS[0]))
    history = _history(renderer, _CALL, RESULTS[0])
    # Many templates print any role, without their models having seen this one.
    knows_role = shows_tools or bool(shapes) or bool(re.search("""['"]tool['"]""", renderer.tool_source))
    shows_results = knows_role and RESULT in history
    return renderer, ToolSupport(
        syntax,
        shows_tools,
        shows_calls=bool(shapes) and (shows_tools or syntax.closer.strip() in history),
        skips_calls=not shapes and shows_tools and shows_results and not renderer.shape.tools_in_system_turn,
        shows_results=shows_results,
        shows_media_in_results=_shows_media_in_results(renderer),
        needs_tools=not after_question(renderer, _CALL, RESULTS[0], ending="reply"),
        turns=_turn_rules(renderer) if shapes else ToolTurnRules(),
    )


def _shows_media_in_results(renderer: Renderer) -> bool:
    """Others drop the picture, refuse it, or print the list of parts."""
    one, two = (
        _history(renderer, _CALL, replace(RESULTS[0], parts=(RESULT, *[ImagePart("", "")] * count))) for count in (1, 2)
    )
    return RESULT in one and one != two and not re.search(r"type\W+image", one)


def _best(finders: list[CallFinder]) -> tuple[Renderer, CallSyntax | None]:
    """A template that prints an object as Python does was meant to be handed JSON text."""
    best: tuple[Renderer, CallSyntax | None] = finders[0].renderer, None
    for finder in finders:
        syntax = finder.syntax()
        if syntax and not (syntax.pairs and syntax.pairs.key_opener.endswith("'") and syntax.head.endswith("{")):
            return finder.renderer, syntax
        best = best if best[1] else (finder.renderer, syntax)
    return best


def _guessed(markers: Markers, tool_prompt: str) -> CallSyntax | None:
    """For a template that writes no calls, from the one marker that is named for them."""
    named = replace(markers, added=()).named(_CALL_MARKERS, tool_prompt) or markers.named(_CALL_MARKERS)
    if not (pair := markers.declared("tool_calls") or (named[0] if len(named) == 1 else None)):
        return None
    opener, closer = pair
    shows_an_object = opener == FALLBACK.trigger or bool(re.search(re.escape(opener) + r"\s*\{", tool_prompt))
    return guessed_between(opener, "" if closer in markers.ends else closer, is_list=not shows_an_object)


def _turn_rules(renderer: Renderer) -> ToolTurnRules:
    def in_order(*words: str, within: Message) -> bool:
        shown = after_question(renderer, within, RESULTS[0], tools=TOOLS, ending="reply", **THINKING_ON)
        places = [shown.find(word) for word in words]
        return -1 not in places and places == sorted(places) and "probe_argument" in shown

    text, reasoning = replace(_CALL, parts=(ANSWER,)), replace(_CALL, reasoning=REASONING)
    shows_reasoning = in_order(REASONING, RESULT, within=reasoning)
    return ToolTurnRules(
        parallel_calls="probe_argument" in _history(renderer, calling({}, {"x": "probe_argument"}), *RESULTS),
        shows_text=in_order(ANSWER, within=text),
        text_precedes_calls=in_order(ANSWER, RESULT, within=replace(text, reasoning=REASONING)),
        text_in_own_turn=ANSWER in _history(renderer, ANSWERED, _CALL, RESULTS[0], ANSWERED, ASKED_AGAIN),
        shows_reasoning=shows_reasoning,
        user_after_result=ASKED_AGAIN.text in _history(renderer, _CALL, RESULTS[0], ASKED_AGAIN),
        result_without_call=RESULT in _history(renderer, Message("tool", (RESULT,))),
    )
