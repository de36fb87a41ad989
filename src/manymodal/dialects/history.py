"""Gathers what a client replays into messages. What no model can see becomes a note, and a notice."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum

from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.notices import Notice
from manymodal.core.request import Message, Part, Role, ToolCall, newest_user_turn, unseen_note

# The first two branches pass over an escaped backslash and a whole pair.
_HALF_A_PAIR = re.compile(r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})")


@dataclass(frozen=True)
class Unseen:
    what: str  # for the model, as in "an uploaded file"
    where: str
    refusal: str | None = None  # for the client, if it is in the newest user turn


class Gap(Enum):
    PARAGRAPH = "\n\n"  # unless the message starts here, or a line has just ended


Piece = Part | Unseen | Gap


def uploaded(where: str) -> Unseen:
    advice = "Send its content as base64, or give its URL."
    return Unseen("an uploaded file", where, f"{where} names a file_id, but this server stores no files. {advice}")


def passage(*pieces: Piece, heading: str | None = None) -> list[Piece]:
    """Sets a document or the like apart from the text around it."""
    return [Gap.PARAGRAPH, *([f"{heading}\n"] if heading else []), *pieces, "\n\n"]


def whole_characters(json_text: str) -> str:
    """Replaces each escaped half of a surrogate pair, which JavaScript's slice() leaves and no parser here takes."""
    if "\\ud" not in json_text and "\\uD" not in json_text:
        return json_text
    return _HALF_A_PAIR.sub(lambda found: "\\ufffd" if found[1] else found[0], json_text)


@dataclass
class Draft:
    role: Role
    pieces: list[Piece] = field(default_factory=list)
    thoughts: list[str | Unseen] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None
    name: str | None = None
    has_spoken: bool = False  # as opposed to holding only notes on hosted tools
    is_spent: bool = False  # it held only thoughts, which have moved on

    def call(self, call_id: str, name: str, arguments: str) -> None:
        self.calls.append(ToolCall(call_id, name, whole_characters(arguments)))


class History:
    def __init__(self) -> None:
        self.drafts: list[Draft] = []
        self.notices: list[Notice] = []

    def add(self, role: Role, pieces: Iterable[Piece] = (), call_id: str | None = None) -> Draft:
        self.drafts.append(Draft(role, list(pieces), call_id=call_id))
        return self.drafts[-1]

    def reply(self, *, with_text: bool = False) -> Draft:
        """The assistant message that is under way. A second text starts another, unless calls are waiting."""
        last = self.drafts[-1] if self.drafts else None
        if last is None or last.role != "assistant" or (with_text and last.has_spoken and not last.calls):
            return self.add("assistant")
        return last

    def forget_earlier_thoughts(self) -> None:
        asked = max((index for index, draft in enumerate(self.drafts) if draft.role == "user"), default=0)
        for draft in self.drafts[:asked]:
            draft.thoughts = []

    def messages(self) -> tuple[Message, ...]:
        """This also completes `notices`."""
        if not self.drafts:
            raise InvalidRequest("The conversation has no message for the model to read.", "messages")
        self._give_thoughts_to_calls()
        newest = newest_user_turn([draft.role for draft in self.drafts])
        return tuple(self._message(draft, index in newest) for index, draft in enumerate(self.drafts))

    def _give_thoughts_to_calls(self) -> None:
        """Templates look for a tool loop's reasoning on the message with the calls, but clients split a reply."""
        thinker = None
        for draft in self.drafts:
            if draft.calls and thinker and not draft.thoughts:
                draft.thoughts, thinker.thoughts = thinker.thoughts, []
                thinker.is_spent = not any(thinker.pieces)
            if draft.role != "assistant" or draft.calls:
                thinker = None
            elif draft.thoughts:
                thinker = draft
        self.drafts = [draft for draft in self.drafts if not draft.is_spent]

    def _message(self, draft: Draft, is_newest: bool) -> Message:
        reasoning = "".join(self._note(one) if isinstance(one, Unseen) else one for one in draft.thoughts)
        parts = tuple(self._parts(draft.pieces, is_newest))
        return Message(draft.role, parts, draft.name, reasoning or None, tuple(draft.calls), draft.call_id)

    def _parts(self, pieces: Iterable[Piece], is_newest: bool) -> Iterator[Part]:
        is_mid_line = False
        for piece in pieces:
            if isinstance(piece, Gap):
                if not is_mid_line:
                    continue
                piece = piece.value
            elif isinstance(piece, Unseen):
                if is_newest and piece.refusal:
                    raise Unsupported(piece.refusal, piece.where)
                piece = self._note(piece)
            if piece != "":
                is_mid_line = isinstance(piece, str) and not piece.endswith("\n")
            yield piece

    def _note(self, unseen: Unseen) -> str:
        self.notices.append(Notice("unseen", unseen.where))
        return unseen_note(unseen.what)
