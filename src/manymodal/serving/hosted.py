"""One configured model, loaded or not. Only the event loop touches it."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from manymodal.core.errors import EngineUnavailable, LoadError, QueueFull
from manymodal.families.base import AnyFamily, Description
from manymodal.loading.footprint import Footprint
from manymodal.loading.loader import Plan
from manymodal.loading.source import LoadedModel, ModelSource
from manymodal.serving.background import Work

log = logging.getLogger(__name__)

State = Literal["unloaded", "loading", "loaded", "unloading"]


class HostedModel:
    """The family stays when the weights go: it is small, and reading a tokenizer again would pause every stream."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.entry = source.entry
        self.name = source.entry.served_name
        self.created = int(time.time())
        self.requests_in_flight = 0

        # Residency's part.
        self.state: State = "unloaded"
        self.model: LoadedModel | None = None
        self.plan: Plan | None = None
        self.waiters: dict[asyncio.Future[LoadedModel], float] = {}  # with the time that each began to wait
        self.users = 0
        self.last_started = self.last_finished = 0.0
        self.leave_for: str | None = None  # why it is to be unloaded once its users have finished
        self.recovering = False
        self.replicas: int | None = None  # on a cluster
        self.last_error: str | None = None
        self.loads: Counter[str] = Counter()
        self.unloads: Counter[str] = Counter()
        self.load_seconds = 0.0

        self._description: Work[Description] | None = None
        self._family: Work[AnyFamily] | None = None
        self._planning: Work[Plan] | None = None
        self._version: object = None

    @property
    def footprint(self) -> Footprint:
        assert self.plan
        return self.plan.footprint

    def fault(self) -> str | None:
        if self.recovering:
            return "The model's worker died, and it is being loaded again."
        return self.model.engine.fault() if self.model else None

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Hold one of the model's places for as long as a request lasts."""
        if self.model and self.model.engine.is_alive and (stall := self.model.engine.fault()):
            raise EngineUnavailable(stall)
        if self.requests_in_flight >= self.entry.max_num_queued_reqs:
            raise QueueFull(f"The model has {self.requests_in_flight} requests running or waiting. Try again shortly.")
        self.requests_in_flight += 1
        try:
            yield
        finally:
            self.requests_in_flight -= 1

    def known_family(self) -> AnyFamily | None:
        return self._family.value if self._family else None

    def known_description(self) -> Description | None:
        if family := self.known_family():
            return family.description
        return self._description.value if self._description else None

    async def describe(self) -> None:
        if self.known_description():
            return
        is_first = self._description is None
        if self._description is None or self._description.error:
            self._description = Work(self.source.describe)
        try:
            await self._description.result()
        except LoadError as error:
            if is_first and not self.last_error:
                log.warning("%s", error)
            self.last_error = self.last_error or str(error)

    async def family(self) -> AnyFamily:
        if self.model:
            return self.model.family
        is_cold = self.state == "unloaded" and not self.waiters
        if self._family and self._family.done and is_cold and self._version != self.source.version():
            self._family = None
        if self._family is None or self._family.error:
            self._version, self._family, self._planning = self.source.version(), Work(self.source.load_family), None
        with self._noting_failure():
            return await self._family.result()

    async def make_plan(self) -> None:
        """Find out what loading would take."""
        family = await self.family()
        if self._planning is None or self._planning.error:
            self._planning = Work(lambda: self.source.plan(family))
        with self._noting_failure():
            plan = await self._planning.result()
        if self.state == "unloaded":
            self.plan = plan

    def note_failure(self, error: LoadError) -> None:
        if str(error) != self.last_error:
            log.error("%s", error)
        self.last_error = str(error)
        self.loads["failed"] += 1

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except LoadError as error:
            self.note_failure(error)
            raise
