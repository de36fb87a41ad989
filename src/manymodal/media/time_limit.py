"""One limit on all the fetching and decoding that a request causes, which also ends when its client leaves."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from manymodal.core.errors import InvalidRequest

SECONDS = 120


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


def check_time(where: str) -> None:
    limit = _current.get()
    if limit and (limit.cancelled or time.monotonic() > limit.deadline):
        raise InvalidRequest(f"{where}: fetching and decoding the request's media took more than {SECONDS} s.", where)
