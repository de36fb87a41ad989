"""POST /v1/completions: the body and its replies."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from manymodal.core.errors import InvalidRequest
from manymodal.core.events import TokenLogprob
from manymodal.core.request import RawPrompt, Request
from manymodal.dialects.generation import MAX_ALTERNATIVES, GenerationBody
from manymodal.dialects.reply import Json, Reply, token_label

_DEFAULT_MAX_TOKENS = 16
_MAX_CHOICES = 2048


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _as_prompts(value: Any) -> list[str | list[int]]:
    if isinstance(value, str) or (value and _is_token_ids(value)):
        return [value]
    if value and isinstance(value, list) and all(isinstance(item, str) or _is_token_ids(item) for item in value):
        return value
    raise ValueError("Input should be a string, a list of token ids, or a non-empty list of either")


class CompletionBody(GenerationBody):
    prompt: Annotated[
        list[str | list[int]],
        PlainValidator(_as_prompts, json_schema_input_type=str | list[int] | list[str | list[int]]),
    ]
    logprobs: Annotated[int | None, BeforeValidator(lambda x: None if x is False else x)] = Field(
        None, ge=0, le=MAX_ALTERNATIVES
    )
    echo: bool = False
    add_special_tokens: bool = True

    def translate(self) -> list[Request]:
        if (choices := len(self.prompt) * self.n) > _MAX_CHOICES:
            raise InvalidRequest(f"Prompts times n makes {choices} choices; the limit is {_MAX_CHOICES}.", "prompt")
        max_tokens = _DEFAULT_MAX_TOKENS if self.token_limit is None else self.token_limit
        options = self._options(max_tokens=max_tokens, logprobs=self.logprobs)
        return [Request(RawPrompt(prompt, self.add_special_tokens, self.echo), options) for prompt in self.prompt]


def _alternatives(token: TokenLogprob) -> dict[str, float] | None:
    """The best few, and the token itself."""
    if token.logprob is None:
        return None
    scores: dict[str, float] = {}
    for piece, logprob in (*token.top, (token.piece, token.logprob)):
        scores.setdefault(token_label(piece), logprob)  # where two are spelled alike, the better one stays
    return scores


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _whole_choice(self, text: str, logprobs: Sequence[TokenLogprob]) -> Json:
        scores = {
            "tokens": [token_label(token.piece) for token in logprobs],
            "token_logprobs": [token.logprob for token in logprobs],
            "top_logprobs": [_alternatives(token) for token in logprobs],
            "text_offset": [token.offset for token in logprobs],
        }
        return {"text": text, "logprobs": scores if logprobs else None}

    def _chunk_choices(self, text: str, logprobs: Sequence[TokenLogprob], *, first: bool) -> list[Json]:
        return [self._whole_choice(text, logprobs)]
