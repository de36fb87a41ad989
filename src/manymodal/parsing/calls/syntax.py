"""What every syntax for tool calls provides."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn

from manymodal.core.reply_structure import ReplyStructure
from manymodal.core.request import ToolCall
from manymodal.parsing.calls.scanner import Scanner, Step
from manymodal.parsing.calls.transcript import Transcript


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def load_object(text: str) -> dict[str, Any] | None:
    """Line breaks inside strings are forgiven, since models write them."""
    try:
        value = json.loads(text, strict=False, parse_constant=_not_json)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def dump_arguments(arguments: dict[str, Any]) -> str | None:
    try:
        return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
    except (ValueError, RecursionError):  # a number too large, or half a surrogate pair
        return None


class CallSyntax(ABC):
    """One or more calls are `lead_in opener (head arguments tail) [separator (head arguments tail)]... closer`."""

    name: str
    opener: str
    tail: str
    separator: str
    closer = ""
    opener_at_the_start = ""  # a pattern, if the reader takes another spelling there
    lead_in = ""  # written before the opener when a call is forced
    answer_lead_in = ""  # written before a formatted answer
    markers: tuple[str, ...] = ()  # tokens that the reader must see, even if they are flagged special

    @abstractmethod
    def head(self, name: str) -> str: ...

    @abstractmethod
    def read(self, text: Scanner, out: Transcript, structure: ReplyStructure) -> Step[None]:
        """Transcribe a reply. Returning before its end stops the generation."""

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (self.head(call.name) + (call.arguments or "{}") + self.tail for call in calls)
        return self.opener + self.separator.join(written) + self.closer

    def _read_formatted_answer(self, text: Scanner, out: Transcript) -> Step[bool]:
        """A reply that does not open with a call is all answer, whatever markers it mentions."""
        if (yield from text.take(self.opener)):
            text.at = 0
            return False
        yield from text.until(sink=out.add_text)
        return True

    def _read_enforced(self, text: Scanner, out: Transcript, structure: ReplyStructure) -> Step[bool]:
        """Stream a call that a grammar vouches for, from its head to the end of its arguments, if one comes."""
        for name in sorted(structure.tools):
            if (yield from text.take(self.head(name))):
                out.start_call(name)
                out.call_is_whole = (yield from text.json_object(out.add_arguments)) is not None
                return True
        return False
