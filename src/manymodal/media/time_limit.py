"""One limit on all the decoding that a request causes, which also ends when its client leaves."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from manymodal.core.errors import InvalidRequest

SECONDS = 120
OVERDUE = f"decoding the request's media took more than {SECONDS} s"


class TimeLimit:
    def __init__(self) -> None:
        self.cancelled = False
        self.deadline = float("inf")

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Start the clock, for the work that this thread does in the block."""
        self.deadline = time.monotonic() + SECONDS
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[TimeLimit | None] = ContextVar("time limit", default=None)


def is_overdue() -> bool:
    limit = _current.get()
    return limit is not None and (limit.cancelled or time.monotonic() > limit.deadline)


def check_time(where: str) -> None:
    if is_overdue():
        raise InvalidRequest(f"{where}: {OVERDUE}.", where)
