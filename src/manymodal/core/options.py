"""How a client asks for a reply to be generated."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]  # in rising order


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json", "regex", "choice", "grammar"]
    definition: Any  # a JSON schema, a pattern, a list of strings, or Lark or GBNF source
    param: str
    strict: bool = True  # if not, what cannot be enforced of a schema is left to the model


@dataclass(frozen=True)
class Truncation:
    """A cut of the input that the client asks for."""

    tokens: int | None  # how many to keep; None is as many as fit
    side: Literal["left", "right"]  # the end that is cut off


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the checkpoint."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to give with each token's own score
    output_format: OutputFormat | None = None
    reasoning_budget: int | None = None  # in tokens
    min_tokens: int = 0
    bad_words: tuple[str, ...] = ()
    allowed_token_ids: frozenset[int] = frozenset()  # none means all
    include_stop: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None  # as `logprobs`, for the prompt's tokens
    return_token_ids: bool = False
    truncation: Truncation | None = None
    cache_salt: str = field(default="", repr=False)
    streamed: bool = False
    only_tokenize: bool = False  # nothing is generated, so the prompt need not fit the context
