"""Finds the markers around a model's reasoning, and around its answer."""

import re
from dataclasses import replace

from manymodal.core.reply_structure import AnswerFrame, ReasoningMarkers
from manymodal.core.request import Chat, Message
from manymodal.parsing.lexemes import MARKER, common_prefix, leading_space, lexemes
from manymodal.prompting.control_tokens import Verbatim
from manymodal.prompting.discovery import samples
from manymodal.prompting.discovery.markers import Markers, closer_of, opener_of
from manymodal.prompting.discovery.samples import ANSWER, ANSWERED, REASONING, THINKING_ON, after_question
from manymodal.prompting.rendering import THINKING_PART, Renderer

_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan", THINKING_PART)
_ABOUT_REASONING = "think|thought|reason"
_PRINTED_PART = re.compile("""['"]type['"]: ?['"]thinking""")
_USUAL = ReasoningMarkers()


def _with_reasoning(renderer: Renderer) -> str:
    """A turn that shows its reasoning. Some templates keep it only beside calls."""
    answered, calling = replace(ANSWERED, reasoning=REASONING), samples.calling({}, reasoning=REASONING)
    if REASONING in (turn := after_question(renderer, answered, ending="none", **THINKING_ON)):
        return turn
    turn = after_question(renderer, calling, samples.RESULTS[0], tools=samples.TOOLS, ending="reply", **THINKING_ON)
    return turn if REASONING in turn else ""


def reasoning_field(renderer: Renderer) -> str | None:
    """Where in a message the template looks for its reasoning."""
    shown = ((field, _with_reasoning(renderer.shaped(reasoning_field=field))) for field in _FIELDS)
    return next((field for field, turn in shown if turn and not _PRINTED_PART.search(turn)), None)


def named_reasoning(markers: Markers, source: str) -> ReasoningMarkers | None:
    """For a template that drops past reasoning, or a model that has no template."""
    if (declared := markers.declared("reasoning_content", "thinking", "reasoning")) and declared[1]:
        return ReasoningMarkers(*declared, gap="")
    if _USUAL.closer in source:
        return _USUAL
    if pair := next((pair for pair in markers.named(_ABOUT_REASONING, source) if pair[1]), None):
        return _USUAL if pair[1] == _USUAL.closer else ReasoningMarkers(*pair, gap="")
    return _USUAL if _USUAL.closer in markers.added else None


def without_reasoning(text: str, reasoning: ReasoningMarkers | None) -> str:
    """Without the empty reasoning, or the part of one, that it begins with."""
    rest = text
    for marker in (reasoning.opener, reasoning.closer, reasoning.gap) if reasoning else ():
        rest = rest.lstrip().removeprefix(marker.strip())
    return text if rest.strip() == text.strip() else rest.lstrip()


def find_reasoning_and_frame(
    renderer: Renderer, markers: Markers
) -> tuple[ReasoningMarkers | None, AnswerFrame | None]:
    prompts = [after_question(renderer, ending="reply", **variables) for variables in ({}, THINKING_ON)]
    earlier_answer, found, _ = after_question(renderer, ANSWERED, samples.ASKED_AGAIN, ending="reply").partition(ANSWER)
    header = common_prefix(*prompts, earlier_answer)
    reasoning = (
        _shown_reasoning(renderer, markers, header, prompts[1])
        or named_reasoning(markers, renderer.source)
        or _dropped_reasoning(renderer)
        or _prefilled_reasoning(renderer, markers, header)
    )
    opener = without_reasoning(earlier_answer.removeprefix(header), reasoning and replace(reasoning, gap=""))
    prefilled = without_reasoning(prompts[0].removeprefix(header), reasoning).strip()
    if not found or not opener.strip() or prefilled not in ("", opener.strip()):
        return _with_frame_after_reasoning(renderer, markers, reasoning) if reasoning else (None, None)
    if reasoning and reasoning.gap.rstrip().endswith(opener.strip()):
        reasoning = replace(
            reasoning, gap=reasoning.gap.rstrip().removesuffix(opener.strip()).removesuffix(leading_space(opener))
        )
    ending = markers.before_end(after_question(renderer, ANSWERED).partition(ANSWER)[2]).strip()
    closer = markers.leading(ending) or ending
    trailers = (ending.removeprefix(closer), reasoning.gap if reasoning else "")
    return reasoning, AnswerFrame(opener, closer, tuple(filter(str.strip, trailers)))


def _shown_reasoning(renderer: Renderer, markers: Markers, header: str, prompt: str) -> ReasoningMarkers | None:
    before, _, after = _with_reasoning(renderer).partition(REASONING)
    between, is_answered, _ = after.lstrip().partition(ANSWER)
    if not (closer := markers.leading(between) or (between.strip() if is_answered else "")):
        return None
    gap = between.removeprefix(closer) if is_answered else leading_space(between.removeprefix(closer))
    opener = before.removeprefix(common_prefix(header, before))
    if not opener.strip():  # the prompt always opens it, or only the prompt does
        mirrored = opener_of(closer) if before.rstrip().endswith(opener_of(closer)) else ""
        opener = mirrored or _from_last_mention(before) or prompt.removeprefix(header)
    return ReasoningMarkers(opener.rstrip(), closer, gap) if opener.strip() and closer not in markers.ends else None


def _dropped_reasoning(renderer: Renderer) -> ReasoningMarkers | None:
    """A template may know its closer only in order to cut what comes before it from a past answer."""
    for closer in filter(opener_of, dict.fromkeys(MARKER.findall(renderer.source))):
        answered = Message("assistant", (Verbatim(opener_of(closer) + REASONING + closer + ANSWER),))
        shown = after_question(renderer, answered, samples.ASKED_AGAIN, ending="reply")
        if ANSWER in shown and REASONING not in shown:
            return ReasoningMarkers(opener_of(closer), closer, gap="")
    return None


def _prefilled_reasoning(renderer: Renderer, markers: Markers, header: str) -> ReasoningMarkers | None:
    """A prompt may open the reasoning, or hold an empty one to switch it off."""
    for variables in (THINKING_ON, dict.fromkeys(THINKING_ON, False)):
        prefilled = after_question(renderer, ending="reply", **variables).removeprefix(header).strip()
        opener = markers.leading(prefilled)
        closer, rest = closer_of(opener), prefilled.removeprefix(opener).strip()
        is_known = closer in markers.added or re.search(_ABOUT_REASONING, opener, re.IGNORECASE)
        if opener and (rest == closer or (is_known and not rest)):
            return ReasoningMarkers(opener, closer, gap="")
    return None


def _from_last_mention(text: str) -> str:
    parts = lexemes(text)
    places = [index for index, lexeme in enumerate(parts) if re.search(_ABOUT_REASONING, lexeme, re.IGNORECASE)]
    return "".join(parts[places[-1] :]) if places else ""


def _with_frame_after_reasoning(
    renderer: Renderer, markers: Markers, reasoning: ReasoningMarkers
) -> tuple[ReasoningMarkers, AnswerFrame | None]:
    """One that the template writes only beside reasoning, or only asks for in words."""
    closer = markers.leading(_with_reasoning(renderer).partition(ANSWER)[2].lstrip())
    if (opener := opener_of(closer)) and opener in reasoning.gap:
        frame = AnswerFrame(opener, closer, only_after_reasoning=True)
        return replace(reasoning, gap=reasoning.gap.partition(opener)[0]), frame
    prompt = samples.probe(renderer, Chat((samples.ASKED,), template_variables=THINKING_ON))
    pairs = replace(markers, added=()).named(r"^<\W*(response|answer)\W*>$", prompt)
    return reasoning, next((AnswerFrame(*pair, only_after_reasoning=True) for pair in pairs if pair[1]), None)
