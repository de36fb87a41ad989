"""What every engine does: token ids in, token ids out."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from manymodal.core.prompt import Prompt
from manymodal.core.sampling import FinishReason, Sampling


@dataclass(frozen=True, slots=True)
class Score:
    """The model's raw log-softmax, before any penalty, bias or temperature."""

    logprob: float
    top: Sequence[tuple[int, float]]
    rank: int | None = None  # of a prompt's token, where the likeliest has 1


@dataclass(frozen=True, slots=True)
class Output:
    token_id: int | None  # None only when no tokens were asked for
    score: Score | None = None
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    prompt_scores: Sequence[Score] = ()  # on the first output, for every prompt token but the first


class EngineLoad(NamedTuple):
    running: int = 0
    waiting: int = 0
    cache_blocks: int = 0
    cache_blocks_used: int = 0


class Engine(Protocol):
    name: str
    description: str  # device, dtype, kernels and cache, for the operator
    context_length: int
    choices_at_once: int  # how many of one request's choices to give it, so that other requests get a turn

    def generate(self, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[Output, None]:
        """Yield outputs until one has a finish reason. Closing the generator cancels the work."""

    def fault(self) -> str | None:
        """Why the engine cannot serve just now, if it cannot."""

    def stall(self) -> str | None:
        """What is stuck that only a new process can free, even if some requests are still served."""

    @property
    def is_alive(self) -> bool:
        """A stalled engine is alive, and may yet go on. A dead one must be replaced."""

    def load(self) -> EngineLoad: ...

    def close(self, reason: str = ...) -> None:
        """Fail the open requests with `reason`, and let go of the weights."""
