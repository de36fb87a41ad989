"""The request fields that the dialects share."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, StrictInt

from manymodal.core import limits
from manymodal.core.errors import Unsupported
from manymodal.core.options import Options
from manymodal.core.sampling_fields import SamplingFields
from manymodal.dialects.body import Body, Fields
from manymodal.dialects.formats import FormatFields

MAX_ALTERNATIVES = 20

# Fields of OpenAI's and of other servers that would change the answer and that we cannot honour,
# each with the values that ask for nothing.
_UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    "audio": (),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "web_search_options": (),
    "documents": (),
    "guided_whitespace_pattern": (),
    "background": (False,),
    "conversation": (),
    "mcp_servers": (),
    "container": (),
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
    # Declared, and so honoured, by some of the routes.
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "reasoning_effort": (),
    "thinking_token_budget": (),
    "truncation": ("disabled",),
    "prompt": ("",),
    "stop": (),
    "n": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": (),
    "functions": (),
    "top_logprobs": (0,),
    "add_special_tokens": (False,),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


StopStrings = Annotated[
    list[Annotated[str, Field(max_length=limits.STOP_STRING_CHARACTERS)]],
    BeforeValidator(_listed),
    Field(max_length=limits.STOP_STRINGS),
]


class SamplingBody(SamplingFields, Body):
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=limits.TOKEN_IDS_IN_AN_OPTION
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop_token_ids: list[StrictInt] = Field([], max_length=limits.TOKEN_IDS_IN_AN_OPTION)
    ignore_eos: bool = False
    stream: bool = False

    def _options(self, *, stop: Sequence[str] = (), **own: Any) -> Options:
        """`own` holds the options that each dialect spells in its own way."""
        for name, value in (self.model_extra or {}).items():
            if isinstance(value, dict):
                value = {key: item for key, item in value.items() if item is not None}
            if name in _UNSUPPORTED and value != [] and value not in _UNSUPPORTED[name]:
                raise Unsupported(f"'{name}' would change the answer, and is not supported here.", name)
        return Options(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            stop=tuple(filter(None, stop)),
            stop_token_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            **own,
        )


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(SamplingBody, FormatFields):
    """Chat and completions."""

    model_config = ConfigDict(extra="allow")

    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=limits.SAMPLES)
    best_of: int = 1
    stop: StopStrings = []
    stream_options: StreamOptions = StreamOptions()

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def _choice_options(self, **own: Any) -> Options:
        if self.best_of not in (1, self.n):
            raise Unsupported("'best_of' is supported only when it equals 'n'.", "best_of")
        return self._options(stop=self.stop, n=self.n, output_format=self.output_format(), **own)
