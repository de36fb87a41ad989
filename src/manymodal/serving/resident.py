"""What a model and an adapter have in common: a name that requests use, and a place in memory that comes and goes."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, TypeVar

from manymodal.core.adapter import Adapter
from manymodal.core.errors import LoadError
from manymodal.loading.hub_progress import Download, DownloadMeter
from manymodal.loading.source import LoadedModel
from manymodal.serving.background import Work

log = logging.getLogger(__name__)

T = TypeVar("T")
State = Literal["unloaded", "loading", "loaded", "unloading"]


class Lent(NamedTuple):
    model: LoadedModel
    adapter: Adapter | None  # it is attached to the model


class Resident(ABC):
    """Only the event loop touches it."""

    def __init__(self, name: str, path: str) -> None:
        self.name = name
        self.created = int(time.time())
        self.requests_in_flight = 0
        self.is_retired = False  # it has left the catalog, and goes once its requests have finished
        self._meter = DownloadMeter(path)

        # Residency's part.
        self.state: State = "unloaded"
        self.waiters: dict[asyncio.Future[Lent], float] = {}  # with the time that each began to wait
        self.users = 0
        self.last_started = self.last_finished = 0.0
        self.leave_for: str | None = None  # why it is to be unloaded once its users have finished
        self.last_error: str | None = None
        self.loads: Counter[str] = Counter()
        self.unloads: Counter[str] = Counter()
        self.load_seconds = 0.0

    @property
    @abstractmethod
    def size(self) -> int:
        """What it takes of the budget while it is in memory."""

    @property
    def memory(self) -> int:
        return 0 if self.state == "unloaded" else self.size

    @property
    def download(self) -> Download | None:
        return self._meter.read() if self.state == "unloaded" else None

    def refuse_waiters(self, error: Exception) -> None:
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_exception(error)
        self.waiters.clear()

    def note_loaded(self, start: float) -> float:
        """Returns the seconds that it took."""
        self.state, self.last_error, self.last_finished = "loaded", None, time.monotonic()
        self.loads["ok"] += 1
        self.load_seconds += (seconds := self.last_finished - start)
        return seconds

    def note_unloaded(self, reason: str) -> None:
        self.state, self.leave_for = "unloaded", None
        self.unloads[reason] += 1
        log.info("Unloaded %s: %s.", self.name, reason)

    def note_failure(self, error: LoadError) -> None:
        if str(error) != self.last_error:
            log.error("%s", error)
        self.last_error = str(error)
        self.loads["failed"] += 1

    def in_background(self, function: Callable[[], T]) -> Work[T]:
        """What it downloads shows as this one's progress."""
        return Work(lambda: self._meter.watch(function))

    @contextmanager
    def _in_flight(self) -> Iterator[None]:
        self.requests_in_flight += 1
        try:
            yield
        finally:
            self.requests_in_flight -= 1

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except LoadError as error:
            self.note_failure(error)
            raise
