"""Answers each line of standard input, a text in JSON, with a line of its blocks. It ends when the server does."""

import json
import os
import signal
import sys
from contextlib import suppress

from manymodal.server.playground.markup.tree import blocks_of

_CPU_SECONDS = 2
_MEMORY_BYTES = 512 << 20
_NICENESS = 10


def main() -> None:
    if sys.platform != "win32":
        import resource

        os.nice(_NICENESS)
        with suppress(ValueError):  # the server's own limit is lower
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    for line in sys.stdin:
        if sys.platform != "win32":  # this ends the process, even within a regular expression
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        try:
            answer = json.dumps(blocks_of(json.loads(line)))
        except (RecursionError, MemoryError):
            answer = ""
        print(answer, flush=True)


if __name__ == "__main__":
    main()
