"""llguidance's matchers, in bounded memory.

All the copies of a matcher share one lexer. It builds its states as tokens are matched, never frees any, and after
passing a limit fails for all of them. So a lexer that has grown or failed is replaced, and its matchers replay their
tokens on the new one.
"""

import resource
import threading
from collections.abc import Callable
from weakref import WeakSet

from llguidance import LLMatcher, LLTokenizer

from manymodal.backends.cpu.memory import trim_heap
from manymodal.constraints.trial import LIMITS

SMALL_BYTES = 4 << 20
_GROWTH_BYTES = 32 << 20
_CROWDED_BYTES = 256 << 20  # of all lexers together. Past it, each may grow by only a small one's size
_WEIGHED_EVERY_BYTES = 1 << 20
_FEW_MASKS = 16  # a lexer that is full so soon would be so again, and each try holds up the engine
_BYTES_A_SECOND = 16 << 20
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_PAGE_BYTES = resource.getpagesize()

_FAILED = LLMatcher(LLTokenizer("byte"), "", log_level=0)  # stands in for one whose memory was given back
_lexers: WeakSet["_Lexer"] = WeakSet()
_lexers_lock = threading.Lock()


def bytes_in_use() -> int:
    """By every model's grammars, cached or not."""
    with _lexers_lock:
        return sum(lexer.bytes for lexer in _lexers)


def _meter() -> int:
    """llguidance reports no sizes, so the pages that a thread touches stand for them.

    Time counts a little too, since memory that was freed and is used again causes no page fault.
    """
    used = resource.getrusage(_THIS_THREAD)
    return used.ru_minflt * _PAGE_BYTES + int((used.ru_utime + used.ru_stime) * _BYTES_A_SECOND)


class _Lexer:
    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        self.needed = self.grown = self.weighed = self.masks = 0
        before = _meter()
        self.matcher = LLMatcher(tokenizer, source, log_level=0, limits=LIMITS)  # releases the GIL
        self.matcher.compute_bitmask()  # the dearest mask, and the first to show a grammar that leads nowhere
        self.needed = len(source) + _meter() - before
        self.is_spent = False
        with _lexers_lock:
            _lexers.add(self)

    @property
    def bytes(self) -> int:
        return self.needed + self.grown

    def release(self, trim: Callable[[], None] = trim_heap, failed: LLMatcher = _FAILED) -> None:
        """The defaults are bound early, since this also runs while the interpreter ends."""
        was_large, self.matcher = self.bytes > SMALL_BYTES, failed
        self.needed = self.grown = 0
        if was_large:
            trim()

    __del__ = release


class Grammar:
    def __init__(self, tokenizer: LLTokenizer, source: str, on_change: Callable[[], None]) -> None:
        """`on_change` is called when it has grown or is spent."""
        self.source = source
        self._tokenizer, self._on_change = tokenizer, on_change
        self._lexer = _Lexer(tokenizer, source)
        self._lock = threading.Lock()

    @property
    def matcher(self) -> LLMatcher:
        """Never advanced."""
        return self._lexer.matcher

    @property
    def bytes(self) -> int:
        return self._lexer.bytes

    @property
    def is_spent(self) -> bool:
        return self._lexer.is_spent

    def start(self) -> "Matcher":
        """A matcher for one choice."""
        return Matcher(self)

    def sound_lexer(self) -> _Lexer:
        with self._lock:
            if self._lexer.is_spent:
                self._lexer = _Lexer(self._tokenizer, self.source)
            return self._lexer

    def weigh(self, lexer: _Lexer, *, has_failed: bool) -> None:
        lexer.weighed = lexer.grown
        allowed = max(lexer.needed, SMALL_BYTES if bytes_in_use() > _CROWDED_BYTES else _GROWTH_BYTES)
        lexer.is_spent |= has_failed or lexer.grown > allowed
        self._on_change()


class Matcher:
    """The part of LLMatcher's interface that a guide needs."""

    _own: LLMatcher
    _lexer: _Lexer
    _lexer_error: str

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._tokens: list[int] = []
        self._replay()

    def compute_bitmask(self) -> bytes:
        mask = self._metered_mask()
        if self._lexer.masks > _FEW_MASKS and "too many states" in self._lexer_error:
            self._replay()
            mask = self._metered_mask()
        return mask

    def consume_token(self, token_id: int) -> bool:
        return self.consume_tokens([token_id])

    def consume_tokens(self, token_ids: list[int]) -> bool:
        is_taken = self._sound().consume_tokens(token_ids)
        self._tokens += token_ids
        if not is_taken:
            self._weigh()
        return is_taken

    def validate_tokens(self, token_ids: list[int]) -> int:
        return self._sound().validate_tokens(token_ids)

    def is_accepting(self) -> bool:
        return self._sound().is_accepting()

    def is_stopped(self) -> bool:
        return self._own.is_stopped()

    def is_error(self) -> bool:
        return self._own.is_error()

    def get_error(self) -> str:
        return self._lexer_error or self._own.get_error()

    def _sound(self) -> LLMatcher:
        if self._lexer.is_spent and not self._own.is_error():
            self._replay()
        return self._own

    def _metered_mask(self) -> bytes:
        self._sound()
        lexer, before = self._lexer, _meter()
        mask = self._own.compute_bitmask()
        lexer.grown += _meter() - before
        lexer.masks += 1
        if self._own.is_error() or lexer.grown > lexer.weighed + _WEIGHED_EVERY_BYTES:
            self._weigh()
        return mask

    def _weigh(self) -> None:
        has_failed = (error := self._own.get_error()).startswith("lexer error")
        self._grammar.weigh(self._lexer, has_failed=has_failed)
        if has_failed:  # at once, since the exception that follows may keep this matcher until the next collection
            self._own, self._lexer_error = _FAILED.deep_copy(), error
            self._lexer.release()

    def _replay(self) -> None:
        lexer = self._grammar.sound_lexer()
        self._own, self._lexer_error = lexer.matcher.deep_copy(), ""
        self._lexer = lexer  # let go of after the copy, so that the heap is trimmed once both are free
        if self._tokens:
            before = _meter()
            self._own.consume_tokens(self._tokens)
            if not self._own.is_stopped():  # counted as growth, a dear mask would spend each new lexer at once
                self._own.compute_bitmask()
            lexer.needed += _meter() - before
