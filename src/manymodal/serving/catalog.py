"""The models behind one port."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, suppress

from manymodal.config.settings import Settings
from manymodal.core.errors import InvalidRequest, LoadError, ModelNotFound
from manymodal.core.tasks import Task, TaskRequest, WrongModel
from manymodal.families.base import AnyFamily
from manymodal.loading.source import ModelSource
from manymodal.serving.hosted import HostedModel
from manymodal.serving.pipeline import notices_of, prepare, stream
from manymodal.serving.progress import Accepted, Produced, Progress, Started
from manymodal.serving.residency import Residency

_TIDY_SECONDS = 0.25
_DESCRIBE_SECONDS = 3


class Catalog:
    def __init__(self, sources: Sequence[ModelSource], settings: Settings) -> None:
        self.settings = settings
        self._models = [HostedModel(source) for source in sources]
        self._named = {name: hosted for hosted in self._models for name in (hosted.name, *hosted.entry.aliases)}
        self._residency = Residency(self._models, settings.max_loaded_models)
        self.default = self._models[0]

    def __iter__(self) -> Iterator[HostedModel]:
        return iter(self._models)

    def find(self, name: str | None) -> HostedModel:
        """The name may be left out where there is nothing to choose."""
        if name in self._named:
            return self._named[name]
        served = ", ".join(hosted.name for hosted in self)
        if name:
            raise ModelNotFound(f"The model '{name[:200]}' is not served here. These are: {served}.", "model")
        if len(self._models) > 1:
            raise InvalidRequest(f"'model' is required. Choose one of: {served}.", "model")
        return self.default

    async def describe(self, models: Sequence[HostedModel]) -> None:
        """Find out what they are, but do not wait long: the hub may be slow to send a config."""
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(hosted.describe() for hosted in models)), _DESCRIBE_SECONDS)

    async def family_that_does(self, hosted: HostedModel, task: Task) -> AnyFamily:
        family = await hosted.family()
        if task not in family.tasks:
            raise await self._wrong_model(hosted, family.tasks, task)
        return family

    async def _wrong_model(self, hosted: HostedModel, tasks: Sequence[Task], wanted: Task) -> WrongModel:
        await self.describe(self._models)
        able = [other.name for other in self if (known := other.known_description()) and wanted in known.tasks]
        return WrongModel(hosted.name, tasks, wanted, able)

    async def run(self, hosted: HostedModel, requests: Sequence[TaskRequest]) -> AsyncGenerator[Progress, None]:
        """Closing the generator cancels the work. The requests all have one task."""
        family = await self.family_that_does(hosted, task := requests[0].task)
        context_length, choices = family.context_length, await prepare(family, requests)
        yield Accepted(choices[0][0].dropped_turns, notices_of(choices))
        async with self._residency.lease(hosted, self.settings.load_timeout) as model:
            # Its files have changed meanwhile, or its cache has turned out small.
            if model.family is not family or family.context_length != context_length:
                if task not in model.family.tasks:
                    raise await self._wrong_model(hosted, model.family.tasks, task)
                choices = await prepare(model.family, requests)
                yield Accepted(choices[0][0].dropped_turns, notices_of(choices))
            yield Started()
            async with aclosing(stream(model, choices)) as events:
                async for index, event in events:
                    yield Produced(index, event)

    def must_be_loaded(self, hosted: HostedModel) -> bool:
        return hosted.entry.pinned

    async def load(self, hosted: HostedModel) -> None:
        async with self._residency.lease(hosted, self.settings.load_timeout):
            pass

    async def unload(self, hosted: HostedModel) -> None:
        await self._residency.unload(hosted, self.settings.drain_timeout)

    async def preload(self) -> bool:
        """Load the pinned models, and then those marked for it while there is room. Says whether to go on serving."""
        failures = 0
        for hosted in sorted((s for s in self if s.entry.pinned or s.entry.preload), key=lambda s: not s.entry.pinned):
            try:
                await hosted.make_plan()
                if hosted.entry.pinned or self._residency.has_room_for(hosted):
                    async with self._residency.lease(hosted, None):
                        pass
            except LoadError:  # which has been logged
                failures += 1
                if hosted.entry.pinned:
                    return False
        return failures < len(self._models)

    async def maintain(self) -> None:
        """Runs until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for hosted in self:
                tasks.create_task(hosted.describe())
            while True:
                self._residency.tidy()
                await asyncio.sleep(_TIDY_SECONDS)

    def close(self) -> None:
        self._residency.close()
