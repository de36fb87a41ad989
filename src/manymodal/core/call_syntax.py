"""How a model writes its tool calls, as data. One reader and one grammar builder work from it."""

from dataclasses import dataclass
from typing import Literal

# Private-use characters stand for what varies from call to call.
NAME, KEY = "\ue000", "\ue001"
CALL_ID, INDEX, TYPE_WORD = "\ue002", "\ue003", "\ue004"
# What a model may write for each of those that carry no meaning for us: the characters, and at most how many.
FILLERS = {CALL_ID: ("[A-Za-z0-9_-]", 40), INDEX: ("[0-9]", 4), TYPE_WORD: ("[a-z]", 8)}


@dataclass(frozen=True)
class PairSyntax:
    """Arguments written one by one, as tags or as Python: `key_opener KEY value_opener VALUE value_closer`."""

    key_opener: str
    value_opener: str
    value_closer: str
    joiner: str
    quote: str = ""  # around a string. Without one, a string is raw text up to the closer
    string_opener: str = ""  # in place of value_opener, where that tells raw text from other values
    sorts_keys: bool = False
    prints_python: bool = False  # for the lists and objects among raw values

    @property
    def is_python(self) -> bool:
        """Its strings have backslash escapes. Any other quote is a marker around raw text."""
        return self.quote in ("'", '"')


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `opener head arguments tail [separator head arguments tail]... closer`."""

    opener: str
    head: str
    tail: str = ""
    separator: str | None = None  # None if a turn holds one call
    closer: str = ""
    trigger: str = ""  # the start of the opener. Without one, calls can only begin a reply
    pairs: PairSyntax | None = None  # None for a JSON object
    lead_in: str = ""  # what the template writes between the prompt and the opener
    answer_lead_in: str = ""  # written before a formatted answer
    other_heads: tuple[str, ...] = ()  # that the model also writes
    variants: tuple["CallSyntax", ...] = ()  # read as well, but never asked for
    layout: Literal["marked", "harmony", "react", "resumed react"] = "marked"

    @property
    def heads(self) -> tuple[str, ...]:
        return self.head, *self.other_heads

    def head_of(self, name: str) -> str:
        return self.head.replace(NAME, name)

    def tail_of(self, name: str) -> str:
        return self.tail.replace(NAME, name)
