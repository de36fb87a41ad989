"""Compiles a large grammar in a process of its own first.

llguidance recurses along chains of rules, references and properties, and overflowing its stack would end the daemon.
This file is also that process's script, so it imports nothing of ours.
"""

import subprocess
import sys

# A grammar shorter than this cannot chain deeply enough to matter.
_HARMLESS_CHARACTERS = 4096
_STACK_BYTES = 4 << 20  # half of what our own threads have
_MEMORY_BYTES = 1 << 30
_SECONDS = 10


def survives(grammar: str) -> bool:
    """Whether compiling ends in good time and without a crash. The grammar may still be invalid."""
    if len(grammar) < _HARMLESS_CHARACTERS:
        return True
    try:
        trial = subprocess.run(
            [sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False
    return trial.returncode == 0


def _compile(grammar: str) -> None:
    import contextlib
    import resource
    import threading

    from llguidance import LLMatcher, LLTokenizer

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()).start()


if __name__ == "__main__":
    _compile(sys.stdin.buffer.read().decode())
