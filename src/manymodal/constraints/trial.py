"""Finds out whether a grammar compiles within bounds, without risking the daemon's memory or its stack.

A short grammar is tried here, under tight limits. A long or dear one is tried in a process of its own, since llguidance
recurses along chains of rules. This file is also that process's script, so it imports nothing of ours.
"""

import contextlib
import re
import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# The default fuel for a step is too little for a password's four lookaheads beside a maxLength.
LIMITS = LLParserLimits(step_lexer_fuel=500_000, max_lexer_states=100_000, verbose_errors=False)
TOO_LARGE = "it is too large or too deeply nested."

_TIGHT_LIMITS = LLParserLimits(
    initial_lexer_fuel=50_000, max_lexer_states=5000, max_grammar_size=50_000, verbose_errors=False
)
_PAST_A_LIMIT = re.compile(r"too (many|big|large)|fuel|limit|unable to determine", re.IGNORECASE)
_QUOTED_SOURCE = re.compile(r"\n\s*\d+ \|.*|\n<non-verbose/>| Enable 'coerce_one_of'.*", re.DOTALL)
_TOKEN_IDS = re.compile(r"<\[\^?[0-9][0-9, -]*\]>")  # of the model's vocabulary, which a trial lacks
_HARMLESS_CHARACTERS = 4096  # a grammar shorter than this cannot chain deeply enough to matter
_MOST_CHARACTERS = 8 << 20
_STACK_BYTES = 4 << 20  # half of what our own threads have
_MEMORY_BYTES = 160 << 20
_SECONDS = 10

_BYTES = LLTokenizer("byte")
_processes = threading.BoundedSemaphore(2)


def fault(grammar: str) -> str:
    """Why the grammar cannot be compiled, or nothing if it can."""
    if len(grammar) > _MOST_CHARACTERS:
        return TOO_LARGE
    if len(grammar) < _HARMLESS_CHARACTERS and not _PAST_A_LIMIT.search(reason := _tried(grammar, _TIGHT_LIMITS)):
        return reason
    try:
        with _processes:
            command = [sys.executable, "-P", __file__]
            trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return TOO_LARGE
    return TOO_LARGE if trial.returncode or not trial.stdout else trial.stdout.decode().strip()


def reason_of(matcher: LLMatcher) -> str:
    reason = " ".join(_QUOTED_SOURCE.sub("", matcher.get_error()).split())
    return reason.replace("NoExtensionBias", "no text satisfies it")[:400]


def _tried(grammar: str, limits: LLParserLimits) -> str:
    matcher = LLMatcher(_BYTES, _TOKEN_IDS.sub("<[65]>", grammar), log_level=0, limits=limits)
    allowed = int.from_bytes(matcher.compute_bitmask()[:32], "little")
    if matcher.is_error() or not allowed:
        return reason_of(matcher)
    # A limit that forced text has passed shows only at the next step.
    matcher.consume_token(allowed.bit_length() - 1)
    matcher.compute_bitmask()
    return reason if _PAST_A_LIMIT.search(reason := reason_of(matcher)) else ""


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (_SECONDS, _SECONDS))  # in case the daemon dies meanwhile
    threading.stack_size(_STACK_BYTES)
    grammar = sys.stdin.buffer.read().decode()
    threading.Thread(target=lambda: sys.stdout.buffer.write(f"{_tried(grammar, LIMITS)}\n".encode())).start()


if __name__ == "__main__":
    _main()
