"""The most that one reply may hold. A short request could otherwise ask for gigabytes."""

from collections.abc import Iterable

from manymodal.core.errors import InvalidRequest
from manymodal.core.prompt import Prompt
from manymodal.core.sampling import Sampling

LOGPROBS = 600_000
REPEATED_TOKENS = 4_000_000
EMBEDDING_FLOATS = 1 << 22
DETOKENIZED_BYTES = 16 << 20
# Clients ask for huge limits and seldom reach them, so a choice that is free to stop is taken to be at most this long.
_LIKELY_TOKENS = 1024


def _logprobs(prompt: Prompt, sampling: Sampling) -> int:
    count = len(prompt.token_ids) * (sampling.prompt_alternatives + 1) if sampling.score_prompt else 0
    if sampling.logprobs is None or sampling.streamed:  # a stream's new tokens are let go as they are sent
        return count
    can_stop = sampling.stop_token_ids or sampling.stop or sampling.constraint
    likely = max(_LIKELY_TOKENS, sampling.min_tokens) if can_stop else sampling.max_tokens
    return count + min(likely, sampling.max_tokens) * (sampling.logprobs + 1)


def check_logprobs(count: int, param: str = "logprobs") -> None:
    if count > LOGPROBS:
        raise InvalidRequest(
            f"The reply would hold {count:,} logprobs or more; the limit is {LOGPROBS:,}. Ask for fewer alternatives, "
            "choices or tokens, or send fewer prompts at once.",
            param,
        )


def check_reply_size(choices: Iterable[tuple[Prompt, Sampling]]) -> None:
    """Before any of it is made."""
    logprobs = repeated = 0
    for prompt, sampling in choices:
        logprobs += _logprobs(prompt, sampling)
        check_logprobs(logprobs, "logprobs" if sampling.prompt_logprobs is None else "prompt_logprobs")
        repeated += len(prompt.token_ids) * (bool(prompt.echo) + sampling.return_token_ids)
        if repeated > REPEATED_TOKENS:
            raise InvalidRequest(
                f"The reply would repeat more than {REPEATED_TOKENS:,} prompt tokens, which is the limit. Ask for "
                "fewer choices, or send fewer prompts at once.",
                "echo" if prompt.echo else "return_token_ids",
            )
