"""Works out from a request and its prompt what the reply may hold: reasoning, calls, a formatted answer."""

from typing import Literal

from manymodal.core.errors import Unsupported
from manymodal.core.options import OutputFormat
from manymodal.core.reply_structure import ReplyStructure
from manymodal.core.request import Chat, tool_name
from manymodal.parsing.calls.syntax import CallSyntax
from manymodal.parsing.reasoning import CLOSER, OPENER

ReasoningState = Literal["none", "may_open", "open"]


def reasoning_state(chat: Chat, prompt_end: str) -> ReasoningState:
    """For a model that reasons. Some templates open the reasoning themselves, or close it to switch reasoning off."""
    if chat.ending == "continue" and (begun := chat.messages[-1].text):
        return "open" if begun.rfind(OPENER) > begun.rfind(CLOSER) else "none"
    if chat.ending == "none" or prompt_end.rstrip().endswith(CLOSER):
        return "none"
    return "open" if prompt_end.rstrip().endswith(OPENER) else "may_open"


def plan_structure(
    chat: Chat, answer: OutputFormat | None, syntax: CallSyntax, reasoning: ReasoningState
) -> ReplyStructure:
    choice = chat.tool_choice
    has_begun = chat.ending == "continue" and chat.messages[-1].text and reasoning != "open"
    if has_begun and (answer or choice.mode == "required"):
        param = answer.param if answer else "tool_choice"
        raise Unsupported(f"{param} cannot be enforced on a message that has already begun.", param)
    if not chat.tools or choice.mode == "none":
        return ReplyStructure(reasoning, formatted=answer is not None)
    strict = any(tool["function"].get("strict") for tool in chat.tools)
    return ReplyStructure(
        reasoning,
        syntax.name,
        frozenset(choice.only or map(tool_name, chat.tools)),
        one_call=not choice.parallel,
        calls_enforced=bool(strict or answer or choice.only or choice.mode == "required"),
        formatted=answer is not None,
    )
