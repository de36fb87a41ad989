"""What one reply may hold."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ReplyStructure:
    """What a reply's text may hold besides the answer."""

    reasoning: Literal["none", "may_open", "open"] = "none"
    call_syntax: str | None = None
    tools: frozenset[str] = frozenset()
    one_call: bool = False
    calls_enforced: bool = False  # so a call is sure to be valid, and can be streamed
    formatted: bool = False  # the answer follows an output format, so it is passed on untouched
