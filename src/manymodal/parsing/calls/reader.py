"""Turns one choice's text into its reasoning, its answer and its calls."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from manymodal.core.events import CallArguments, CallStart, Event, Finish, Reasoning, Text, Usage
from manymodal.core.reply_structure import ReplyStructure
from manymodal.core.request import Chat
from manymodal.parsing.calls.deepseek import DeepseekMarkers
from manymodal.parsing.calls.react import OBSERVATION, ReAct
from manymodal.parsing.calls.scanner import Scanner
from manymodal.parsing.calls.syntax import CallSyntax
from manymodal.parsing.calls.tagged import Tagged
from manymodal.parsing.calls.transcript import Transcript
from manymodal.parsing.reasoning import ReasoningSplitter

TAGGED, DEEPSEEK, REACT, REACT_RESUMED = Tagged(), DeepseekMarkers(), ReAct(resumed=False), ReAct(resumed=True)
SYNTAXES: dict[str, CallSyntax] = {syntax.name: syntax for syntax in (TAGGED, DEEPSEEK, REACT, REACT_RESUMED)}


def react_for(chat: Chat) -> CallSyntax:
    return REACT_RESUMED if chat.messages[-1].role == "tool" else REACT


class ReplyReader:
    def __init__(self, structure: ReplyStructure) -> None:
        self._splitter = ReasoningSplitter(structure)
        self._text, self._out = Scanner(), Transcript()
        syntax = SYNTAXES[structure.call_syntax] if structure.call_syntax else None
        self._steps = syntax.read(self._text, self._out, structure) if syntax else None
        self.done = False  # nothing that the model could add would count

    @property
    def inside_call(self) -> bool:
        return not self._out.call_is_whole

    def feed(self, text: str, usage: Usage, *, final: bool = False, cut_short: bool = False) -> list[Event]:
        reasoning, answer = self._splitter.feed(text, final=final)
        events: list[Event] = [Reasoning(reasoning, usage)] if reasoning else []
        if self._steps is None:
            return [*events, Text(answer, (), usage)] if answer else events
        self._text.text += answer
        self._text.ended, self._text.cut_short = final, cut_short
        self.done = next(self._steps, True) is True
        if self.done:
            self._out.close()
        for kind, piece in self._out.pieces:
            if kind == "text":
                events.append(Text(piece, (), usage))
            else:
                events.append(
                    CallStart(piece, usage) if kind == "call" else CallArguments(piece, usage, kind != "arguments")
                )
        self._out.pieces.clear()
        return events


def _comes_after_a_call(stop: str | None) -> bool:
    """ReAct clients send the marker that ends an action as a stop string of their own."""
    return stop is None or stop.strip().startswith(OBSERVATION.strip("\n:"))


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
