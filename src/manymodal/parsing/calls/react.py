"""ReAct, as Qwen-1 and Qwen2 write it: a thought, then an action or the final answer."""

from manymodal.core.reply_structure import ReplyStructure
from manymodal.parsing.calls.json_text import dump_arguments, load_object
from manymodal.parsing.calls.scanner import Scanner, Step
from manymodal.parsing.calls.transcript import Transcript

THOUGHT, OBSERVATION = "Thought:", "\nObservation:"
ACTION, INPUT, FINAL = "\nAction:", "\nAction Input:", "\nFinal Answer:"


def _tidied(arguments: str) -> str:
    """As proper JSON if it nearly is, and otherwise as written."""
    return dump_arguments(load_object(arguments)) or arguments


def read(text: Scanner, out: Transcript, structure: ReplyStructure) -> Step[None]:
    """The reply ends where the model begins to make up an observation."""
    syntax = structure.call_syntax
    assert syntax
    if structure.formatted and (yield from text.take(syntax.answer_lead_in)):
        yield from text.until(sink=out.add_text)
        return
    yield from text.skip_space()
    start, thought = text.at, ""
    if (yield from text.take(ACTION.lstrip())):
        marker: str | None = ACTION
    elif (yield from text.take(FINAL.lstrip())):
        marker = FINAL
    elif (yield from text.take(THOUGHT)) or syntax.layout == "resumed react":
        # It is the text of a call, but is left out before a final answer, so it has to wait.
        thought, marker = yield from text.text_until(ACTION, FINAL, OBSERVATION)
    else:
        marker = yield from text.until(ACTION, FINAL, OBSERVATION, sink=out.add_text)
        start = text.at - len(marker or "")
        out.add_text("\n" * (marker == FINAL))

    while marker == ACTION:
        marker, is_call = yield from _read_action(text, out, structure, thought.strip())
        if not is_call:
            text.at, marker = start, None
        elif structure.one_call:
            return
        start, thought = text.at - len(marker or ""), ""
    if marker == FINAL:
        if not out.calls:
            yield from text.skip_space()
            yield from text.until(OBSERVATION, sink=out.add_text)
        return
    text.at = start
    yield from text.until(OBSERVATION, sink=out.add_text)


def _read_action(
    text: Scanner, out: Transcript, structure: ReplyStructure, thought: str
) -> Step[tuple[str | None, bool]]:
    """The marker that follows, and whether this was a call."""
    name, marker = yield from text.text_until(INPUT, OBSERVATION)
    if marker != INPUT or name.strip() not in structure.tools:
        return marker, False
    if structure.calls_enforced and (yield from text.take(" ")):
        out.add_text(thought)
        out.start_call(name.strip())
        out.call_is_whole = (yield from text.json_object(out.add_arguments)) is not None
        return (None if structure.one_call else (yield from text.until(ACTION, OBSERVATION))), True
    arguments, marker = yield from text.text_until(ACTION, OBSERVATION, FINAL, f"\n{THOUGHT}")
    if marker is None and text.cut_short:
        return marker, False
    out.add_text(thought)
    out.add_call(name.strip(), _tidied(arguments.strip() or "{}"))
    # A thought here can only be about a result that the model has not seen.
    return (FINAL if marker == f"\n{THOUGHT}" else marker), True
