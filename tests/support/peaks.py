"""The most memory that a block takes."""

import tracemalloc
from contextlib import contextmanager


@contextmanager
def traced():
    """Gives a function that tells it afterwards, in bytes. It sees Python's and numpy's allocations."""
    peaks = []
    tracemalloc.start()
    try:
        yield peaks.pop
    finally:
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
