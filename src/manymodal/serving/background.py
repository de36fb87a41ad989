"""Slow, blocking work that any number of requests can wait for, and that outlives those who leave."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from manymodal.core.errors import LoadError

T = TypeVar("T")


class Work(Generic[T]):
    """It runs on a daemon thread, so that a long download cannot hold up an exit."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._finished: Future[None] = Future()
        self._finished.set_running_or_notify_cancel()  # from here on no waiter can cancel it
        self.value: T | None = None
        self.error: LoadError | None = None
        threading.Thread(target=self._run, args=(function,), name="model loader", daemon=True).start()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self.value = function()
        except BaseException as error:
            # A new one, because a traceback would keep half-loaded weights alive.
            self.error = type(error)(str(error)) if isinstance(error, LoadError) else LoadError(repr(error))
        with contextlib.suppress(RuntimeError):  # a waiter's loop has closed
            self._finished.set_result(None)

    @property
    def done(self) -> bool:
        return self._finished.done()

    async def result(self) -> T:
        if not self.done:
            await asyncio.wrap_future(self._finished)
        if self.error:
            raise type(self.error)(str(self.error))
        return self.value  # type: ignore[return-value]
