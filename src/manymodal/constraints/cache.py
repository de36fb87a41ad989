"""Compiles grammars, on the request's own thread, and keeps the recent ones."""

import threading
from collections.abc import Callable, Set
from functools import partial

from manymodal.constraints import effort, trial
from manymodal.constraints.matcher import SMALL_BYTES, Grammar, bytes_in_use
from manymodal.constraints.vocabulary import Vocabulary
from manymodal.core.errors import InvalidRequest, QueueFull
from manymodal.tokenizing.tokenizer import Tokenizer

__all__ = ["Grammar", "GrammarCache"]

_GRAMMARS_KEPT = 64
_BYTES_KEPT = 64 << 20
_BYTES_IN_USE = 512 << 20


class GrammarCache:
    def __init__(self, tokenizer: Tokenizer, size: int, hidden_ids: Set[int]) -> None:
        self._make_vocabulary = partial(Vocabulary, tokenizer, size, hidden_ids)
        self._vocabulary: Vocabulary | None = None
        self._recent: dict[str, Grammar] = {}  # oldest first. Sizes change, which an LRU library would not see
        self._lock = threading.Lock()

    def vocabulary(self) -> Vocabulary:
        with self._lock:
            self._vocabulary = self._vocabulary or self._make_vocabulary()
            return self._vocabulary

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()

    def trusted(self, source: str) -> Grammar:
        """A grammar that another process has compiled and found sound."""
        return self._known(source) or self._kept(self._compiled(source))

    def checked(self, write: Callable[[], str], subject: str, param: str) -> Grammar:
        try:
            with effort.limited():
                source = write()
            return self._known(source) or self._kept(self._tried_and_compiled(source))
        except (ValueError, RecursionError) as error:
            reason = str(error)[:400]
        # Raised out here, so that no traceback keeps a failed grammar alive.
        raise InvalidRequest(f"{subject} cannot be enforced: {reason}", param)

    def compiles(self, source: str) -> bool:
        """Whether `checked` would take this grammar. Nothing is kept."""
        return not trial.fault(source)

    def _known(self, source: str) -> Grammar | None:
        with self._lock:
            if known := self._recent.pop(source, None):
                self._recent[known.source] = known
            return known

    def _compiled(self, source: str) -> Grammar:
        return Grammar(self.vocabulary().compiled, source, self._evict)

    def _tried_and_compiled(self, source: str) -> Grammar:
        if reason := trial.fault(source):
            raise ValueError(reason)
        grammar = self._compiled(source)
        if grammar.matcher.is_error():
            raise ValueError(trial.reason_of(grammar.matcher))
        if grammar.bytes > SMALL_BYTES and bytes_in_use() > _BYTES_IN_USE:
            del grammar
            self.clear()
            raise QueueFull("The server is enforcing too many large grammars. Try again shortly.")
        return grammar

    def _kept(self, grammar: Grammar) -> Grammar:
        if not grammar.matcher.is_error():
            with self._lock:
                self._recent[grammar.source] = grammar
            self._evict()
        return grammar

    def _evict(self) -> None:
        with self._lock:
            room, newest_first = _BYTES_KEPT, []
            for grammar in reversed(self._recent.values()):
                if not grammar.is_spent and grammar.bytes <= room:
                    room -= grammar.bytes
                    newest_first.append(grammar)
            self._recent = {grammar.source: grammar for grammar in reversed(newest_first[:_GRAMMARS_KEPT])}
