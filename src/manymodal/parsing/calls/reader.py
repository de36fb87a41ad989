"""Turns one choice's text into its reasoning, its answer and its calls."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from manymodal.core.events import CallArguments, CallStart, Event, Finish, Reasoning, Text, Usage
from manymodal.core.reply_structure import ReplyStructure
from manymodal.parsing.calls import harmony, marked, react
from manymodal.parsing.calls.scanner import Scanner, Step
from manymodal.parsing.calls.transcript import Transcript
from manymodal.parsing.frame import unframe
from manymodal.parsing.reasoning import ReasoningSplitter

_READERS = {"marked": marked.read, "harmony": harmony.read, "react": react.read, "resumed react": react.read}


class ReplyReader:
    def __init__(self, structure: ReplyStructure) -> None:
        self._structure = structure
        self._splitter = ReasoningSplitter(structure)
        self._framed, self._text, self._out = Scanner(), Scanner(), Transcript()
        self._unframing: Step[None] | None = None
        self._unframed: list[str] = []
        self._reasoning: list[str] = []
        syntax = structure.call_syntax
        self._steps = _READERS[syntax.layout](self._text, self._out, structure) if syntax else None
        self.done = False  # nothing that the model could add would count

    @property
    def inside_call(self) -> bool:
        return not self._out.call_is_whole

    def feed(self, text: str, usage: Usage, *, final: bool = False, cut_short: bool = False) -> list[Event]:
        reasoning, answer = self._splitter.feed(text, final=final)
        answer = self._without_frame(answer, final)
        if self._structure.tools and not self._structure.calls_enforced:
            self._reasoning.append(reasoning)
            if final and not cut_short and self._splitter.state == "inside":
                answer = self._calls_ending_the_reasoning()
        events: list[Event] = [Reasoning(reasoning, usage)] if reasoning else []
        if self._steps is None:
            return [*events, Text(answer, (), usage)] if answer else events
        self._text.text += answer
        self._text.ended, self._text.cut_short = final, cut_short
        self.done = next(self._steps, True) is True
        if self.done:
            self._out.close()
        for kind, piece in self._out.pieces:
            match kind:
                case "text":
                    events.append(Text(piece, (), usage))
                case "reasoning":
                    events.append(Reasoning(piece, usage))
                case "call":
                    events.append(CallStart(piece, usage))
                case _:
                    events.append(CallArguments(piece, usage, kind != "arguments"))
        self._out.pieces.clear()
        return events

    def _calls_ending_the_reasoning(self) -> str:
        """Models sometimes call a tool and end their turn without closing the reasoning."""
        syntax, reasoning = self._structure.call_syntax, "".join(self._reasoning)
        if not (syntax and syntax.trigger and syntax.trigger in reasoning):
            return ""
        calls = reasoning[reasoning.index(syntax.trigger) :]
        events = ReplyReader(replace(self._structure, reasoning="none")).feed(calls, Usage(), final=True)
        return "" if any(isinstance(event, Text) for event in events) else calls

    def _without_frame(self, answer: str, final: bool) -> str:
        frame, formatted = self._structure.frame, self._structure.formatted
        if not frame or (frame.only_after_reasoning and not (self._splitter.has_reasoned or formatted)):
            return answer
        self._unframing = self._unframing or unframe(self._framed, self._unframed.append, frame, formatted=formatted)
        self._framed.text += answer
        self._framed.ended = final
        next(self._unframing, None)
        answer = "".join(self._unframed)
        self._unframed.clear()
        return answer


def _comes_after_a_call(stop: str | None) -> bool:
    """ReAct clients send the marker that ends an action as a stop string of their own."""
    return stop is None or stop.strip().startswith(react.OBSERVATION.strip("\n:"))


async def read_reply(events: AsyncGenerator[Event, None], structure: ReplyStructure) -> AsyncGenerator[Event, None]:
    reader = ReplyReader(structure)
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Finish):
                cut_short = event.reason == "length" or not _comes_after_a_call(event.stop_string)
                for found in reader.feed("", event.usage, final=True, cut_short=cut_short):
                    yield found
                yield replace(event, reason="length") if reader.inside_call else event
                return
            assert isinstance(event, Text)
            read = reader.feed(event.text, event.usage)
            first = read.pop(0).text if read and isinstance(read[0], Text) else ""  # type: ignore[union-attr]
            for found in (replace(event, text=first), *read):
                yield found
            if reader.done:
                break
    yield Finish("length" if reader.inside_call else "stop", event.usage)
