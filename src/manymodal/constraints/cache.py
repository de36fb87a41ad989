"""Compiles grammars, on the request's own thread, and keeps the recent ones."""

import re
import threading
from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from manymodal.constraints import trial
from manymodal.constraints.vocabulary import Vocabulary
from manymodal.core.errors import InvalidRequest
from manymodal.tokenizing.tokenizer import Tokenizer

_GRAMMARS_KEPT = 64
_LIMITS = LLParserLimits(verbose_errors=False)
_BYTES = LLTokenizer("byte")
_QUOTED_SOURCE = re.compile(r"\n\s*\d+ \|.*|\n<non-verbose/>| Enable 'coerce_one_of'.*", re.DOTALL)


@dataclass(frozen=True)
class Grammar:
    source: str
    matcher: LLMatcher  # never advanced

    def start(self) -> LLMatcher:
        """A matcher for one choice."""
        return self.matcher.deep_copy()


class GrammarCache:
    def __init__(self, tokenizer: Tokenizer, size: int, hidden_ids: Set[int]) -> None:
        self._make_vocabulary = partial(Vocabulary, tokenizer, size, hidden_ids)
        self._vocabulary: Vocabulary | None = None
        self._recent: LRUCache[str, Grammar] = LRUCache(_GRAMMARS_KEPT)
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
        return self._recent.get(source) or self._compiled(source)

    def checked(self, write: Callable[[], str], subject: str, param: str) -> Grammar:
        try:
            source = write()
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{subject} cannot be enforced: {str(error)[:400]}", param) from None
        with self._lock:
            if known := self._recent.get(source):
                return known
        if not trial.survives(source):
            raise InvalidRequest(f"{subject} cannot be enforced: it is too large or too deeply nested.", param)
        compiled = self._compiled(source)
        if compiled.matcher.is_error():
            reason = " ".join(_QUOTED_SOURCE.sub("", compiled.matcher.get_error()).split())
            reason = reason.replace("NoExtensionBias", "no text satisfies it")
            raise InvalidRequest(f"{subject} cannot be enforced: {reason[:400]}", param)
        return compiled

    def compiles(self, source: str) -> bool:
        """Whether `checked` would take this grammar. Nothing is kept."""
        if not trial.survives(source):
            return False
        matcher = LLMatcher(_BYTES, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        return not matcher.is_error()

    def _compiled(self, source: str) -> Grammar:
        matcher = LLMatcher(self.vocabulary().compiled, source, log_level=0, limits=_LIMITS)  # releases the GIL
        matcher.compute_bitmask()  # the dearest mask, and the first to show a grammar that leads nowhere
        compiled = Grammar(source, matcher)
        if not matcher.is_error():
            with self._lock:
                self._recent[source] = compiled
        return compiled
