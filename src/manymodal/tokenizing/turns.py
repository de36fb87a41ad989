"""Long texts are tokenized one at a time, since each takes hundreds of times its size in memory."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

MEMORY_A_BYTE = 400  # of the text in UTF-8, where every byte is a token
LONG_CHARACTERS = 32_768
# A thread and not a lock, since each thread's heap would keep what it had freed.
_THREAD = ThreadPoolExecutor(1, "long texts")


def in_turn(text: str, tokenize: Callable[[], T]) -> T:
    return _THREAD.submit(tokenize).result() if len(text) > LONG_CHARACTERS else tokenize()
