"""What a family streams back for one choice. An unstreamed reply is these, collected."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from manymodal.core.sampling import FinishReason


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0  # among the completion tokens
    audio_seconds: float = 0.0  # that a speech model has been through

    @classmethod
    def total(cls, choices: Mapping[int, "Usage"], samples: int) -> "Usage":
        """Each run of `samples` choices shares a prompt, which counts once."""
        prompts = [usage for index, usage in choices.items() if index % samples == 0]
        return cls(
            sum(usage.prompt_tokens for usage in prompts),
            sum(usage.completion_tokens for usage in choices.values()),
            sum(usage.cached_tokens for usage in prompts),
            sum(usage.reasoning_tokens for usage in choices.values()),
            sum(usage.audio_seconds for usage in prompts),
        )


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    piece: bytes
    logprob: float | None  # None for a prompt's first token
    top: Sequence[tuple[bytes, float]]
    offset: int  # in characters, into the choice's text


class RankedToken(NamedTuple):
    token_id: int
    piece: bytes
    logprob: float
    rank: int


@dataclass(frozen=True, slots=True)
class PromptReport:
    """What the request asked to be told of its prompt."""

    token_ids: Sequence[int] | None
    logprobs: Sequence[Sequence[RankedToken]] | None  # for every token but the first: itself, then the likeliest


@dataclass(frozen=True, slots=True)
class Text:
    """A piece of the answer, or the echoed prompt. Every token gives one, if need be with no text."""

    text: str
    logprobs: Sequence[TokenLogprob]
    usage: Usage  # so far
    token_id: int | None = None
    prompt: PromptReport | None = None  # only on a choice's first event


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str
    usage: Usage


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str
    usage: Usage


@dataclass(frozen=True, slots=True)
class CallArguments:
    """More of the latest call's arguments."""

    text: str
    usage: Usage
    is_whole: bool = False  # if not, they are enforced, and so are sure to be JSON


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    usage: Usage
    grounding: Mapping[str, Any] | None = None  # the boxes and the action that the text holds
    stop_string: str | None = None


Event = Text | Reasoning | CallStart | CallArguments | Finish
