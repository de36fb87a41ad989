"""Resolves a request's sampling options against the checkpoint's defaults."""

import hashlib
import logging
import secrets
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

from manymodal.core.errors import InvalidRequest
from manymodal.core.options import Options
from manymodal.core.prompt import Prompt
from manymodal.core.sampling import Sampling
from manymodal.tokenizing.bad_words import spell_bad_words
from manymodal.tokenizing.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# Used where neither the request nor the checkpoint says. OpenAI's defaults, so no hidden top-k.
_NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_NOT_APPLIED = (
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings"),
    *("min_length", "min_new_tokens", "sequence_bias", "forced_bos_token_id", "forced_eos_token_id"),
)


def check_token_ids(ids: Iterable[int], vocabulary: int, param: str) -> None:
    for token_id in ids:
        if not 0 <= token_id < vocabulary:
            raise InvalidRequest(f"{param}: token id {token_id} is outside 0 to {vocabulary - 1}.", param)


def _check_min_tokens(options: Options, stop_token_ids: frozenset[int]) -> None:
    if options.max_tokens is not None and options.min_tokens > options.max_tokens:
        reason = f"min_tokens is {options.min_tokens}, but the limit on the reply's tokens is {options.max_tokens}."
        raise InvalidRequest(reason, "min_tokens")
    if options.min_tokens and options.allowed_token_ids and options.allowed_token_ids <= stop_token_ids:
        raise InvalidRequest("allowed_token_ids holds only stop tokens, which min_tokens forbids.", "allowed_token_ids")


class SamplingDefaults:
    def __init__(
        self,
        generation_config: Mapping[str, Any],
        tokenizer: Tokenizer,
        vocabulary: int,
        operators: Mapping[str, Any],
    ) -> None:
        config = {key: value for key, value in generation_config.items() if value is not None}
        self._values = {name: config.get(name, neutral) for name, neutral in _NEUTRAL.items()}
        if config.get("do_sample") is False:
            self._values["temperature"] = 0.0
        self._values |= {name: value for name, value in operators.items() if name in _NEUTRAL}
        self._max_tokens: int = operators.get("max_tokens") or max(config.get("max_new_tokens", 0), 0)
        # A request's prompts, of which there may be thousands, share these.
        self._check_allowed = lru_cache(2)(partial(check_token_ids, vocabulary=vocabulary, param="allowed_token_ids"))
        self._bad_words = lru_cache(2)(partial(spell_bad_words, tokenizer=tokenizer, vocabulary=vocabulary))
        self._vocabulary = vocabulary
        listed = config.get("eos_token_id", [])
        eos_ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer.pretrained.eos_token_id]
        self.end_ids = frozenset(i for i in eos_ids if i is not None and 0 <= i < vocabulary)
        if ignored := [name for name in _NOT_APPLIED if config.get(name)]:
            log.warning("The checkpoint's generation settings %s are not applied.", ", ".join(ignored))

    def resolve(self, options: Options, prompt: Prompt, context_length: int) -> Sampling:
        check_token_ids(options.logit_bias, self._vocabulary, "logit_bias")
        check_token_ids(options.stop_token_ids, self._vocabulary, "stop_token_ids")
        self._check_allowed(options.allowed_token_ids)
        stop_token_ids = options.stop_token_ids | (frozenset() if options.ignore_eos else self.end_ids | prompt.end_ids)
        _check_min_tokens(options, stop_token_ids)
        values = self._values | {name: value for name in _NEUTRAL if (value := getattr(options, name)) is not None}
        values["top_k"] = min(max(values["top_k"], 0), self._vocabulary)
        room = context_length - len(prompt.token_ids)
        wanted = max(self._max_tokens or room, options.min_tokens) if options.max_tokens is None else options.max_tokens
        return Sampling(
            max_tokens=min(wanted, room),
            logit_bias=options.logit_bias,
            seed=secrets.randbits(64) if options.seed is None else options.seed,
            stop=options.stop,
            stop_token_ids=stop_token_ids,
            include_stop=options.include_stop,
            skip_special_tokens=options.skip_special_tokens,
            min_tokens=options.min_tokens,
            allowed_token_ids=options.allowed_token_ids,
            bad_words=self._bad_words(options.bad_words) if options.bad_words else (),
            logprobs=options.logprobs,
            score_prompt=options.prompt_logprobs is not None or bool(prompt.echo and options.logprobs is not None),
            prompt_logprobs=options.prompt_logprobs,
            return_token_ids=options.return_token_ids,
            streamed=options.streamed,
            cache_salt=hashlib.sha256(options.cache_salt.encode()).digest() if options.cache_salt else b"",
            **values,
        )
