"""gpt-oss's replies: a run of messages, each with a header that names its channel and its recipient.

Its template writes a call's header in one order and the model mostly in the other, so no sample can show this syntax.
"""

import re

from manymodal.core.call_syntax import NAME
from manymodal.core.reply_structure import ReplyStructure
from manymodal.parsing.calls.json_text import dump_arguments, load_object
from manymodal.parsing.calls.scanner import Scanner, Step
from manymodal.parsing.calls.transcript import Transcript

START, CHANNEL, MESSAGE, END, CONSTRAIN = "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"
NEXT_MESSAGE = f"{START}assistant"
FINAL, PREAMBLE = f"{CHANNEL}final{MESSAGE}", f"{CHANNEL}commentary{MESSAGE}"
RECIPIENT = f" to=functions.{NAME}"
HEADS = tuple(
    f"{start}{kind}{MESSAGE}"
    for start in (f"{CHANNEL}commentary{RECIPIENT}", f"{RECIPIENT}{CHANNEL}commentary")
    for kind in (f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json", "")
)
_ENDS_THE_TURN = ("<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, MESSAGE, END, CONSTRAIN, *_ENDS_THE_TURN)

_ADDRESS = re.compile(r"to=(?:functions\.)?(.*?)\s*(?:<\||\s(?:json|code)\s*$|$)", re.DOTALL)


def read(text: Scanner, out: Transcript, structure: ReplyStructure) -> Step[None]:
    marker: str | None = END
    while marker == END:
        header = yield from _header(text)
        if header is None:
            return
        if address := _ADDRESS.search(header):
            marker = yield from _call(text, out, structure, address[1])
        elif structure.formatted:
            marker = yield from text.until(sink=out.add_text)
        else:
            is_reasoning = header.partition(CHANNEL)[2].startswith("analysis")
            out.start_paragraph()
            marker = yield from text.until(
                END, *_ENDS_THE_TURN, sink=out.add_reasoning if is_reasoning else out.add_text
            )
        if structure.one_call and out.calls:
            return


def _header(text: Scanner) -> Step[str | None]:
    """Empty if the prompt has written it, and None if the reply ends within it."""
    start = text.at
    opened = yield from text.take_loosely(NEXT_MESSAGE)
    after_role = text.at
    if opened or (yield from text.take_loosely(CHANNEL)) or (yield from text.take_loosely("to=functions.")):
        text.at = after_role
        header, marker = yield from text.text_until(MESSAGE)
        return header if marker else None
    text.at = start
    return ""


def _call(text: Scanner, out: Transcript, structure: ReplyStructure, name: str) -> Step[str | None]:
    if structure.calls_enforced and name in structure.tools:
        out.start_call(name)
        out.call_is_whole = (yield from text.json_object(out.add_arguments)) is not None
        return (yield from text.until(END, *_ENDS_THE_TURN))
    body, marker = yield from text.text_until(END, *_ENDS_THE_TURN)
    is_bare = not body.strip() and not (marker is None and text.cut_short)
    if name in structure.tools and (arguments := dump_arguments({} if is_bare else load_object(body))):
        out.add_call(name, arguments)
    else:
        out.start_paragraph()
        out.add_text(body)
    return marker
