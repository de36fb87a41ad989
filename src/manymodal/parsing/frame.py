"""Takes away the markers that some models write around their answer."""

from manymodal.core.reply_structure import AnswerFrame
from manymodal.parsing.calls.scanner import Scanner, Sink, Step


def unframe(text: Scanner, sink: Sink, frame: AnswerFrame, *, formatted: bool) -> Step[None]:
    """A formatted answer ends with its format, so whatever follows the opener belongs to it."""
    if formatted:
        yield from text.take(frame.opener)
    elif (yield from text.take_loosely(frame.opener)):
        if frame.opener:
            yield from text.skip_space()
        yield from _until_closed(text, sink, frame)
    yield from text.until(sink=sink)


def _until_closed(text: Scanner, sink: Sink, frame: AnswerFrame) -> Step[None]:
    while frame.closer and (yield from text.until(frame.closer, sink=sink)):
        for trailer in sorted(frame.trailers, key=len, reverse=True):
            if (yield from text.take_loosely(trailer)):
                return
        start = text.at
        if not (yield from text.skip_space()) or not frame.only_after_reasoning:
            return
        text.at = start
        sink(frame.closer)  # an ordinary tag, which the answer only mentions
