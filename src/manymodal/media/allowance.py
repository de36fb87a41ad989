"""The memory that all of a process's decoding shares."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from manymodal.backends.cpu.memory import trim_heap
from manymodal.core.errors import QueueFull
from manymodal.media.time_limit import is_overdue

SHARED_BYTES = 512 << 20
LARGEST_JOB_BYTES = 768 << 20  # one that needs more than is shared runs alone, and one that needs more than this never
_TRIM_AFTER_BYTES = 256 << 20
_POLL_SECONDS = 0.1


class Allowance:
    """Jobs start in the order that they came, so small ones cannot starve a large one."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def reserved(self, size: int) -> Iterator[None]:
        """Waits for room. The block must reserve no more, or it could wait for itself."""
        if size := min(size, self.total):
            self._take(size)
        try:
            yield
        finally:
            if size >= _TRIM_AFTER_BYTES:
                trim_heap()  # each thread has a heap of its own, which would keep what it has freed
            with self._changed:
                self.used -= size
                self._changed.notify_all()

    def _take(self, size: int) -> None:
        with self._changed:
            self._waiting.append(ticket := object())
            try:
                while self._waiting[0] is not ticket or self.used + size > self.total:
                    if is_overdue():
                        raise QueueFull("The server is busy decoding other requests' media. Try again shortly.")
                    self._changed.wait(_POLL_SECONDS)
                self.used += size
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()


DECODING = Allowance(SHARED_BYTES)
