"""How one choice is generated, with every default resolved."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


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

    def uniform(self, step: int) -> float:
        """This step's draw in [0, 1). It needs no state, so a step that is run again draws the same."""
        digest = hashlib.blake2b(f"{self.seed} {self.choice} {step}".encode(), digest_size=8).digest()
        return (int.from_bytes(digest) >> 11) / 2**53

    def finish_reason(self, token_id: int, generated: int) -> FinishReason | None:
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if generated >= self.max_tokens else None
