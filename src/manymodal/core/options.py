"""How a client asks for a reply to be generated."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json", "regex", "choice", "grammar"]
    definition: Any  # a JSON schema, a pattern, a list of strings, or Lark or GBNF source
    param: str
    strict: bool = True  # if not, what cannot be enforced of a schema is left to the model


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
