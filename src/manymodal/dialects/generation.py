"""The request fields that chat and completions share."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from manymodal.core.errors import Unsupported
from manymodal.core.request import Options
from manymodal.dialects.body import Body, Fields

MAX_ALTERNATIVES = 20

# Fields of OpenAI's and of other servers that would change the answer and that we cannot honour,
# each with the values that ask for nothing.
_UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "audio": (),
    "modalities": (["text"],),
    "reasoning_effort": (),
    "thinking_token_budget": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    "documents": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "structured_outputs": (),
    "grammar": ("",),
    "json_schema": (),
    "allowed_token_ids": (),
    "bad_words": (),
    "min_tokens": (0,),
    "use_beam_search": (False,),
    "num_beams": (1,),
    "length_penalty": (1,),
    "repeat_penalty": (1,),
    "no_repeat_ngram_size": (0,),
    "max_new_tokens": (),
    "typical_p": (1,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "truncation": ("disabled",),
    # Declared, and so honoured, by one of the two routes.
    "echo": (False,),
    "suffix": ("",),
    "tools": (),
    "functions": (),
    "top_logprobs": (0,),
    "add_special_tokens": (False,),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int = Field(1, ge=1, le=128)
    best_of: int = 1
    stop: Annotated[list[Annotated[str, Field(max_length=1024)]], BeforeValidator(_listed)] = Field([], max_length=256)
    stop_token_ids: list[StrictInt] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def _options(self, *, max_tokens: int | None, logprobs: int | None) -> Options:
        for name, value in (self.model_extra or {}).items():
            if isinstance(value, dict):
                value = {key: item for key, item in value.items() if item is not None}
            if name in _UNSUPPORTED and value != [] and value not in _UNSUPPORTED[name]:
                raise Unsupported(f"'{name}' would change the answer, and is not supported here.", name)
        if self.best_of not in (1, self.n):
            raise Unsupported("'best_of' is supported only when it equals 'n'.", "best_of")
        return Options(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            n=self.n,
            stop=tuple(stop for stop in self.stop if stop),
            stop_token_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
        )
