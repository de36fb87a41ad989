"""How one choice is generated, with every default resolved."""

import hashlib
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from manymodal.core.notices import Notice
from manymodal.core.reply_structure import ReplyStructure

FinishReason = Literal["stop", "length"]
TokenMask = NDArray[np.bool_]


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
    logprobs: int | None = None
    score_prompt: bool = False
    num_beams: int = 1
    reading: ReplyStructure = field(default_factory=ReplyStructure)  # plugins know it by this name
    constraint: Constraint | None = None
    notices: tuple[Notice, ...] = ()

    def uniform(self, step: int) -> float:
        """This step's draw in [0, 1). It needs no state, so a step that is run again draws the same."""
        digest = hashlib.blake2b(f"{self.seed} {self.choice} {step}".encode(), digest_size=8).digest()
        return (int.from_bytes(digest) >> 11) / 2**53

    def finish_reason(self, token_id: int, generated: int) -> FinishReason | None:
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if generated >= self.max_tokens else None
