"""What one reply may hold besides its answer, and the markers that set those parts off."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from manymodal.core.call_syntax import CallSyntax

# After a prompt that has closed it, a model may still write an empty reasoning, but is not let into one by a grammar.
ReasoningState = Literal["none", "closed", "may_open", "open"]


@dataclass(frozen=True)
class ReasoningMarkers:
    opener: str = "<think>"  # with any whitespace that the model writes before it
    closer: str = "</think>"
    gap: str = "\n\n"  # between the closer and whatever follows


@dataclass(frozen=True)
class AnswerFrame:
    """Markers around the answer itself."""

    opener: str
    closer: str
    trailers: tuple[str, ...] = ()  # what may follow the closer, and belongs to it
    only_after_reasoning: bool = False


@dataclass(frozen=True)
class ReplyStructure:
    reasoning: ReasoningState = "none"
    call_syntax: CallSyntax | None = None
    tools: Mapping[str, Any] = field(default_factory=dict)  # the schema of each that may be called
    one_call: bool = False
    calls_enforced: bool = False  # so a call is sure to be valid, and can be streamed
    calls_required: bool = False
    formatted: bool = False  # the answer follows an output format, so it is passed on untouched
    markers: ReasoningMarkers = ReasoningMarkers()
    frame: AnswerFrame | None = None

    @property
    def is_plain(self) -> bool:
        return self.reasoning == "none" and not self.call_syntax and not self.frame
