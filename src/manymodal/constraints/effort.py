"""Bounds the work of writing one grammar, since a short schema can ask for many patterns and lists that are dear."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_STEPS = 3_000_000  # a step is about a microsecond, or a character of the grammar

_left: ContextVar[int | None] = ContextVar("steps left", default=None)


@contextlib.contextmanager
def limited() -> Iterator[None]:
    """Within another such block, that one's allowance goes on."""
    outermost = _left.set(_STEPS) if _left.get() is None else None
    try:
        yield
    finally:
        if outermost:
            _left.reset(outermost)


def spend(steps: int) -> None:
    if (left := _left.get()) is not None:
        _left.set(left - steps)
        if steps > left:
            raise ValueError("there is too much to rewrite in one request")
