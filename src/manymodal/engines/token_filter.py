"""Holds one choice to its `min_tokens`, `allowed_token_ids` and `bad_words`."""

import numpy as np

from manymodal.core.errors import InvalidRequest
from manymodal.core.sampling import WORD_COMPLETE, Sampling, TokenMask

DEAD_END = (
    "No token can come next: bad_words, allowed_token_ids, min_tokens and any output format together forbid them all."
)


class TokenFilter:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._generated = 0
        self._states = {0} if sampling.bad_words else set()
        self._completing: dict[int, list[int]] = {}
        self._outside: TokenMask | None = None

    @classmethod
    def of(cls, sampling: Sampling) -> "TokenFilter | None":
        must_go_on = sampling.min_tokens and sampling.stop_token_ids
        return cls(sampling) if must_go_on or sampling.allowed_token_ids or sampling.bad_words else None

    def narrowed(self, by_grammar: TokenMask | None, size: int, ahead: int = 0) -> TokenMask | None:
        """The tokens that may not come next. It can look `ahead` of what it has accepted only with no bad words."""
        sampling = self._sampling
        is_early = self._generated + ahead < sampling.min_tokens
        if not (is_early or sampling.allowed_token_ids or sampling.bad_words):
            return by_grammar
        banned = self._not_allowed(size).copy() if by_grammar is None else self._not_allowed(size) | by_grammar
        for state in self._states:
            banned[self._completes_a_word(state)] = True
        if is_early:
            with_stops = banned.copy()
            with_stops[list(sampling.stop_token_ids)] = True
            # A format that has nothing more to add ends, however short it is.
            banned = banned if by_grammar is not None and with_stops.all() else with_stops
        if banned.all():
            raise InvalidRequest(DEAD_END, "bad_words" if sampling.bad_words else "allowed_token_ids")
        return banned

    def accept(self, token_id: int) -> None:
        self._generated += 1
        if words := self._sampling.bad_words:
            self._states = {0, *(words[state].get(token_id, 0) for state in self._states)} - {WORD_COMPLETE}

    def _not_allowed(self, size: int) -> TokenMask:
        if self._outside is None:
            self._outside = np.full(size, bool(allowed := self._sampling.allowed_token_ids))
            self._outside[list(allowed)] = False
        return self._outside

    def _completes_a_word(self, state: int) -> list[int]:
        if state not in self._completing:
            steps = self._sampling.bad_words[state]
            self._completing[state] = [token_id for token_id, after in steps.items() if after == WORD_COMPLETE]
        return self._completing[state]
