"""POST /v1/completions: the body and its replies."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.events import Event, Finish, Text, TokenLogprob
from manymodal.core.infill import Infill
from manymodal.core.request import RawPrompt, Request
from manymodal.dialects.body import is_token_ids
from manymodal.dialects.choices import ChoicesReply, finish_of
from manymodal.dialects.generation import MAX_ALTERNATIVES, GenerationBody
from manymodal.dialects.reply import Json, token_label

_DEFAULT_MAX_TOKENS = 16


def _as_prompts(value: Any) -> list[str | list[int]]:
    if isinstance(value, str) or (value and is_token_ids(value)):
        return [value]
    if isinstance(value, list) and len(value) > limits.CHOICES:
        raise ValueError(f"There are {len(value)} prompts; the limit is {limits.CHOICES}")
    if value and isinstance(value, list) and all(isinstance(item, str) or is_token_ids(item) for item in value):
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
    suffix: str = ""
    echo: bool = False
    add_special_tokens: bool = True

    def translate(self, default_max_tokens: int | None = _DEFAULT_MAX_TOKENS) -> list[Request]:
        if (choices := len(self.prompt) * self.n) > limits.CHOICES:
            raise InvalidRequest(f"Prompts times n makes {choices} choices; the limit is {limits.CHOICES}.", "prompt")
        size = sum(len(prompt) + len(self.suffix) for prompt in self.prompt)
        # One prompt that is not to be cut gets the error that names the context.
        if size > limits.PROMPT_CHARACTERS and (len(self.prompt) > 1 or self.truncate_prompt_tokens):
            reason = f"The prompts hold {size} characters together; the limit is {limits.PROMPT_CHARACTERS}."
            raise InvalidRequest(reason, "prompt")
        is_unstated = self.max_tokens is None and self.max_completion_tokens is None
        max_tokens = default_max_tokens if is_unstated else self.token_limit
        options = self._choice_options(max_tokens=max_tokens, logprobs=self.logprobs)
        return [Request(self._input(prompt), options) for prompt in self.prompt]

    def _input(self, prompt: str | list[int]) -> RawPrompt:
        if not self.suffix:
            return RawPrompt(prompt, self.add_special_tokens, self.echo)
        for name in ("echo", "truncate_prompt_tokens"):
            if getattr(self, name):
                raise Unsupported(f"'suffix' cannot be combined with '{name}'.", name)
        return Infill(prompt, self.add_special_tokens, suffix=self.suffix)


def _alternatives(token: TokenLogprob) -> dict[str, float] | None:
    """The best few, and the token itself."""
    if token.logprob is None:
        return None
    scores: dict[str, float] = {}
    for piece, logprob in (*token.top, (token.piece, token.logprob)):
        scores.setdefault(token_label(piece), logprob)  # where two are spelled alike, the better one stays
    return scores


def _choice(events: Sequence[Event]) -> Json:
    texts = [event for event in events if isinstance(event, Text)]
    tokens = [token for event in texts for token in event.logprobs]
    scores = {
        "tokens": [token_label(token.piece) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [_alternatives(token) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }
    return {"text": "".join(event.text for event in texts), "logprobs": scores if tokens else None}


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    prompt_in_choice = True

    def _whole_choice(self, events: Sequence[Event]) -> Json:
        return _choice(events) | {"finish_reason": finish_of(events).reason}

    def _chunk_choices(self, choice: int, event: Event, *, first: bool) -> list[Json]:
        return [self._whole_choice([event]) if isinstance(event, Finish) else _choice([event])]
