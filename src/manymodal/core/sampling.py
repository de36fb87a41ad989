"""How one choice is generated, with every default resolved."""

import hashlib
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from manymodal.core.adapter import Adapter
from manymodal.core.notices import Notice
from manymodal.core.reply_structure import ReplyStructure

FinishReason = Literal["stop", "length"]
TokenMask = NDArray[np.bool_]
# An automaton: for each state, the state that a token leads to. Any token may begin a word, from state 0.
BadWords = Sequence[Mapping[int, int]]
WORD_COMPLETE = -1


class Guide(Protocol):
    """One choice's progress through a constraint."""

    @property
    def satisfied(self) -> bool:
        """The output may end here."""

    @property
    def exhausted(self) -> bool:
        """The output must end here."""

    def banned(self, favourite: Callable[[], int]) -> TokenMask | None:
        """The tokens that may not come next, if any. `favourite` gives the model's own first choice."""

    def accept(self, token_id: int) -> None:
        """Never raises: a fault comes out of the next `banned`."""


class Constraint(Protocol):
    def start(self, stop_token_ids: Set[int]) -> Guide: ...

    def as_json(self) -> dict[str, Any]:
        """For an engine that samples in another process."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    choice: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    include_stop: bool = False  # the stop string or token stays in the text
    skip_special_tokens: bool = True
    min_tokens: int = 0  # no stop token or string counts among the first so many
    allowed_token_ids: frozenset[int] = frozenset()  # none means all
    bad_words: BadWords = ()
    logprobs: int | None = None
    score_prompt: bool = False  # for an echo, or for `prompt_logprobs`
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    streamed: bool = False
    cache_salt: bytes = field(default=b"", repr=False)  # only requests with the same one share cached work
    num_beams: int = 1
    reading: ReplyStructure = field(default_factory=ReplyStructure)  # plugins know it by this name
    constraint: Constraint | None = None
    notices: tuple[Notice, ...] = ()
    adapter: Adapter | None = None  # it must be attached to the engine

    @property
    def prompt_alternatives(self) -> int:
        return max(self.logprobs or 0, self.prompt_logprobs or 0)

    def uniform(self, step: int) -> float:
        """This step's draw in [0, 1). It needs no state, so a step that is run again draws the same."""
        digest = hashlib.blake2b(f"{self.seed} {self.choice} {step}".encode(), digest_size=8).digest()
        return (int.from_bytes(digest) >> 11) / 2**53

    def finish_reason(self, token_id: int, generated: int) -> FinishReason | None:
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if generated >= self.max_tokens else None
