"""The request fields that the dialects share."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.options import Options, Truncation
from manymodal.core.sampling_fields import SamplingFields
from manymodal.dialects.body import Body, Fields
from manymodal.dialects.foreign_fields import refuse_unsupported, with_synonyms_read
from manymodal.dialects.formats import FormatFields

MAX_ALTERNATIVES = 20
BAD_WORDS = 1024
BAD_WORD_CHARACTERS = 128
BAD_WORDS_BYTES = 16 << 10
ALLOWED_TOKEN_IDS = 1 << 18  # the largest vocabularies
CACHE_SALT_CHARACTERS = 1024


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _paired(biases: Any) -> Any:
    """llama.cpp's clients send a list of [id, bias], in which false bans the token."""
    if not isinstance(biases, list):
        return biases
    if not all(isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is int for pair in biases):
        raise ValueError("Input should be an object that maps token ids to biases")
    return {token_id: -100 if bias is False else bias for token_id, bias in biases}


def _short_together(words: list[str]) -> list[str]:
    if (size := sum(len(word.encode()) for word in words)) > BAD_WORDS_BYTES:
        raise ValueError(f"They take {size} bytes together; the limit is {BAD_WORDS_BYTES}")
    return words


StopStrings = Annotated[
    list[Annotated[str, Field(max_length=limits.STOP_STRING_CHARACTERS)]],
    Field(max_length=limits.STOP_STRINGS, fail_fast=True),
    BeforeValidator(_listed),
]
_BadWords = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=BAD_WORD_CHARACTERS)]],
    Field(max_length=BAD_WORDS, fail_fast=True),
    AfterValidator(_short_together),
]
_Biases = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=limits.TOKEN_IDS_IN_AN_OPTION, fail_fast=True),
    BeforeValidator(_paired),
]


class TruncationFields(Fields):
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] | None = None

    def asked_truncation(self, usual_side: Literal["left", "right"]) -> Truncation | None:
        if (tokens := self.truncate_prompt_tokens) == 0:
            reason = "truncate_prompt_tokens must be at least 1, or -1 for as many as fit."
            raise InvalidRequest(reason, "truncate_prompt_tokens")
        return Truncation(None if tokens == -1 else tokens, self.truncation_side or usual_side) if tokens else None


class SamplingBody(SamplingFields, TruncationFields, Body):
    model_config = ConfigDict(extra="allow")

    logit_bias: _Biases = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop_token_ids: list[StrictInt] = Field([], max_length=limits.TOKEN_IDS_IN_AN_OPTION, fail_fast=True)
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    bad_words: _BadWords = []
    allowed_token_ids: list[StrictInt] = Field([], max_length=ALLOWED_TOKEN_IDS, fail_fast=True)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: str | None = Field(None, min_length=1, max_length=CACHE_SALT_CHARACTERS)
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _read_synonyms(cls, data: Any) -> Any:
        return with_synonyms_read(data, cls.model_fields) if isinstance(data, dict) else data

    def _options(self, *, stop: Sequence[str] = (), **own: Any) -> Options:
        """`own` holds the options that each dialect spells in its own way."""
        refuse_unsupported(self.model_extra or {}, penalises=self.repetition_penalty not in (None, 1))
        return Options(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=None if self.seed == -1 else self.seed,  # as in vLLM and llama.cpp
            stop=tuple(filter(None, stop)),
            stop_token_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            min_tokens=self.min_tokens,
            bad_words=tuple(self.bad_words),
            allowed_token_ids=frozenset(self.allowed_token_ids),
            include_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            truncation=self.asked_truncation("left"),
            cache_salt=self.cache_salt or "",
            streamed=self.stream,
            **own,
        )


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(SamplingBody, FormatFields):
    """Chat and completions."""

    model_config = ConfigDict(extra="allow")

    # llama.cpp and Ollama say "no limit" with -1, and "until the context is full" with -2.
    max_tokens: int | None = Field(None, ge=-2)
    max_completion_tokens: int | None = Field(None, ge=-2)
    n: int = Field(1, ge=1, le=limits.SAMPLES)
    best_of: int = 1
    stop: StopStrings = []
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    return_token_ids: bool = False
    include_reasoning: bool = True
    stream_options: StreamOptions = StreamOptions()

    @property
    def token_limit(self) -> int | None:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return None if limit is None or limit < 0 else limit

    def _choice_options(self, **own: Any) -> Options:
        if self.best_of not in (1, self.n):
            raise Unsupported("'best_of' is supported only when it equals 'n'.", "best_of")
        return self._options(
            stop=self.stop,
            n=self.n,
            output_format=self.output_format(),
            prompt_logprobs=self.prompt_logprobs,
            return_token_ids=self.return_token_ids,
            **own,
        )
