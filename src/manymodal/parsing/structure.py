"""Works out from a request and its prompt what the reply may hold: reasoning, calls, a formatted answer."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any

from manymodal.core.call_syntax import CallSyntax
from manymodal.core.errors import Unsupported
from manymodal.core.options import OutputFormat
from manymodal.core.reply_structure import AnswerFrame, ReasoningMarkers, ReasoningState, ReplyStructure
from manymodal.core.request import Chat, tool_name
from manymodal.parsing.calls import harmony


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        yield from (string for item in value for string in _strings(item))


@dataclass(frozen=True)
class ModelSyntax:
    """How one model writes its replies."""

    calls: CallSyntax
    reasoning: ReasoningMarkers | None = None
    frame: AnswerFrame | None = None

    @property
    def fixed_text(self) -> str:
        """Every marker that a reader must see is in this."""
        return "\n".join([*_strings(astuple(self)), *(harmony.MARKERS if self.calls.layout == "harmony" else ())])

    def plan(self, chat: Chat, answer: OutputFormat | None, prompt_end: str) -> ReplyStructure:
        choice, reasoning = chat.tool_choice, self._reasoning_state(chat, prompt_end.rstrip())
        has_begun = chat.ending == "continue" and chat.messages[-1].text and reasoning != "open"
        if has_begun and (answer or choice.mode == "required"):
            param = answer.param if answer else "tool_choice"
            raise Unsupported(f"{param} cannot be enforced on a message that has already begun.", param)
        calls, frame = self.calls, self.frame
        if frame and not frame.only_after_reasoning and (has_begun or prompt_end.endswith(frame.opener)):
            frame = replace(frame, opener="")
        if calls.layout == "harmony" and (has_begun or prompt_end.endswith(calls.answer_lead_in)):
            calls = replace(calls, answer_lead_in="")
        markers = self.reasoning or ReasoningMarkers()
        structure = ReplyStructure(reasoning, formatted=answer is not None, markers=markers, frame=frame)
        if not chat.tools or choice.mode == "none":
            return replace(structure, call_syntax=calls if calls.layout == "harmony" else None)
        tools = {tool_name(tool): tool["function"].get("parameters") for tool in chat.tools}
        strict = any(tool["function"].get("strict") for tool in chat.tools)
        return replace(
            structure,
            call_syntax=calls,
            tools={name: tools[name] for name in choice.only or tools},
            one_call=not choice.parallel,
            calls_enforced=bool(strict or answer or choice.only or choice.mode == "required"),
            calls_required=choice.mode == "required",
        )

    def _reasoning_state(self, chat: Chat, prompt_end: str) -> ReasoningState:
        """Some templates open the reasoning themselves, or close it to switch reasoning off."""
        if not self.reasoning:
            return "none"
        opener, closer = self.reasoning.opener.strip(), self.reasoning.closer
        if chat.ending == "continue" and (begun := chat.messages[-1].text):
            return "open" if begun.rfind(opener) > begun.rfind(closer) else "none"
        if chat.ending == "none":
            return "none"
        return "closed" if prompt_end.endswith(closer) else "open" if prompt_end.endswith(opener) else "may_open"
