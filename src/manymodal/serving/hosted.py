"""One configured model or adapter, loaded or not."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from manymodal.core.adapter import Adapter
from manymodal.core.errors import EngineUnavailable, LoadError, QueueFull
from manymodal.families.base import AnyFamily, Description
from manymodal.loading.footprint import Footprint
from manymodal.loading.loader import Plan
from manymodal.loading.source import LoadedModel, ModelSource
from manymodal.serving.background import Work
from manymodal.serving.resident import Resident

log = logging.getLogger(__name__)


class HostedModel(Resident):
    """The family stays when the weights go: it is small, and reading a tokenizer again would pause every stream."""

    footprint: Footprint  # of its last load: the plan's, less what its cache gave up for adapters

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source.entry.served_name, source.entry.model)
        self.source = source
        self.entry = source.entry
        self.adapters = {name: HostedAdapter(self, name, path) for name, path in self.entry.adapters.items()}

        # Residency's part.
        self.model: LoadedModel | None = None
        self.plan: Plan | None = None
        self.comes_back = False  # with no request to ask for it
        self.recovering = False
        self.replicas: int | None = None  # on a cluster

        self._description: Work[Description] | None = None
        self._family: Work[AnyFamily] | None = None
        self._planning: Work[Plan] | None = None
        self._version: object = None

    @property
    def base(self) -> Self:
        return self

    @property
    def is_pinned(self) -> bool:
        return self.entry.pinned and not self.is_retired

    @property
    def size(self) -> int:
        return self.footprint.total if self.plan else 0

    @property
    def is_stale(self) -> bool:
        """Whether its files on disk have changed since they were read."""
        return bool(self._family and self._family.done) and self._version != self.source.version()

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
        with self._in_flight():
            yield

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
            self._description = self.in_background(self.source.describe)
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
        if is_cold and self.is_stale:
            self._family = None
        if self._family is None or self._family.error:
            self._version, self._planning = self.source.version(), None
            self._family = self.in_background(self.source.load_family)
        with self._noting_failure():
            return await self._family.result()

    async def make_plan(self) -> None:
        """Find out what loading would take, unless a load has been asked for already."""
        if self.state != "unloaded" or self.waiters:
            return
        family = await self.family()
        if self._planning is None or self._planning.error:
            self._planning = self.in_background(lambda: self.source.plan(family))
        with self._noting_failure():
            plan = await self._planning.result()
        if self.state == "unloaded":
            self.plan, self.footprint = plan, plan.footprint

    def plan_again_from(self, source: ModelSource) -> None:
        """At its next load. Its cache's share depends on how many models there are."""
        self.source, self._planning = source, None


class HostedAdapter(Resident):
    """Its requests take its base's places, and are prepared by its base's family."""

    is_pinned = False

    def __init__(self, base: HostedModel, name: str, path: str) -> None:
        super().__init__(name, path)
        self.base, self.path = base, path
        self.adapter: Adapter | None = None  # held only while it is attached or waited for
        self._size = 0
        self._reading: Work[Adapter] | None = None

    @property
    def size(self) -> int:
        """0 until it has been read once."""
        return self._size

    @contextmanager
    def admit(self) -> Iterator[None]:
        with self.base.admit(), self._in_flight():
            yield

    async def family(self) -> AnyFamily:
        return await self.base.family()

    async def read(self) -> None:
        if self.adapter:
            return
        if self._reading is None or self._reading.error:
            self._reading = self.in_background(lambda: self.base.source.read_adapter(self.name, self.path))
        with self._noting_failure():
            adapter = await self._reading.result()
        self.adapter, self._reading = self.adapter or adapter, None
        self._size, self.last_error = self.adapter.size, None

    async def check(self) -> None:
        """Raises if it is bad, and otherwise learns its size."""
        await self.read()
        self.let_go()

    async def make_plan(self) -> None:
        await self.read()  # so that a bad one is refused before its base is downloaded
        await self.base.make_plan()
        await self.read()  # it may have been let go meanwhile

    def let_go(self) -> None:
        if self.state == "unloaded" and not self.waiters:
            self.adapter = None


Hosted = HostedModel | HostedAdapter
