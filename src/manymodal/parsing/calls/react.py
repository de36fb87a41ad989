"""ReAct, as Qwen-1 and Qwen2 write it: a thought, then an action or the final answer."""

from manymodal.core.reply_structure import ReplyStructure
from manymodal.parsing.calls.scanner import Scanner, Step
from manymodal.parsing.calls.syntax import CallSyntax, dump_arguments, load_object
from manymodal.parsing.calls.transcript import Transcript

THOUGHT, OBSERVATION = "Thought:", "\nObservation:"
ACTION, INPUT, FINAL = "\nAction:", "\nAction Input:", "\nFinal Answer:"


def _tidied(arguments: str) -> str:
    """As proper JSON if it nearly is, and otherwise as written."""
    parsed = load_object(arguments)
    return (None if parsed is None else dump_arguments(parsed)) or arguments


class ReAct(CallSyntax):
    opener = separator = ACTION
    tail = ""
    opener_at_the_start = r"\s*Action:"

    def __init__(self, *, resumed: bool) -> None:
        """After an observation the prompt has begun the next thought, and the reply resumes it."""
        self.name = "react, resumed" if resumed else "react"
        self.lead_in = " " if resumed else f"{THOUGHT} "
        self.answer_lead_in = f"{self.lead_in}I now know the final answer{FINAL} "
        self._resumed = resumed

    def head(self, name: str) -> str:
        return f" {name}{INPUT} "

    def read(self, text: Scanner, out: Transcript, structure: ReplyStructure) -> Step[None]:
        """The reply ends where the model begins to make up an observation."""
        if structure.formatted and (yield from text.take(self.answer_lead_in)):
            yield from text.until(sink=out.add_text)
            return
        yield from text.skip_space()
        start, thought = text.at, ""
        if (yield from text.take(ACTION.lstrip())):
            marker: str | None = ACTION
        elif (yield from text.take(FINAL.lstrip())):
            marker = FINAL
        elif (yield from text.take(THOUGHT)) or self._resumed:
            # It is the text of a call, but is left out before a final answer, so it has to wait.
            thought, marker = yield from text.text_until(ACTION, FINAL, OBSERVATION)
        else:
            marker = yield from text.until(ACTION, FINAL, OBSERVATION, sink=out.add_text)
            start = text.at - len(marker or "")
            out.add_text("\n" * (marker == FINAL))

        while marker == ACTION:
            marker, is_call = yield from self._read_action(text, out, structure, thought.strip())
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
        self, text: Scanner, out: Transcript, structure: ReplyStructure, thought: str
    ) -> Step[tuple[str | None, bool]]:
        """The marker that follows, and whether this was a call."""
        start = text.at
        name, marker = yield from text.text_until(INPUT, OBSERVATION)
        if marker != INPUT or name.strip() not in structure.tools:
            return marker, False
        if structure.calls_enforced and (yield from text.take(" ")):
            text.at = start
            out.add_text(thought)
            thought = ""
            if (yield from self._read_enforced(text, out, structure)):
                return (None if structure.one_call else (yield from text.until(ACTION, OBSERVATION))), True
            yield from text.until(INPUT)
        arguments, marker = yield from text.text_until(ACTION, OBSERVATION, FINAL, f"\n{THOUGHT}")
        if marker is None and text.cut_short:
            return marker, False
        out.add_text(thought)
        out.add_call(name.strip(), _tidied(arguments.strip() or "{}"))
        # A thought here can only be about a result that the model has not seen.
        return (FINAL if marker == f"\n{THOUGHT}" else marker), True
