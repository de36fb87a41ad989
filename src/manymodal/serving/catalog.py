"""The models behind one port."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from typing import NamedTuple

from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.errors import InvalidRequest, LoadError, ModelNotFound
from manymodal.core.tasks import Task, TaskRequest, WrongModel
from manymodal.families.base import AnyFamily
from manymodal.loading.source import ModelSource
from manymodal.serving.hosted import Hosted, HostedAdapter, HostedModel
from manymodal.serving.pipeline import notices_of, prepare, stream, with_adapter
from manymodal.serving.progress import Accepted, Produced, Progress, Started
from manymodal.serving.residency import Residency

_TIDY_SECONDS = 0.25
_DESCRIBE_SECONDS = 3


class Listing(NamedTuple):
    """A model's place in the catalog. Its names and adapters can change while it stays loaded."""

    hosted: HostedModel
    entry: ModelEntry
    adapters: dict[str, HostedAdapter]

    @property
    def served(self) -> list[Hosted]:
        return [self.hosted, *self.adapters.values()]


class Catalog:
    why_fixed: str | None = None  # if it cannot change while serving

    def __init__(self, sources: Sequence[ModelSource], settings: Settings) -> None:
        self.residency = Residency(settings)
        self.listings: list[Listing] = []
        self.pending: list[Hosted] = []  # being checked for a change, and not yet served
        self.on_trial: set[Hosted] = set()  # served, but the change may yet be taken back
        self.switch([Listing(hosted, hosted.entry, hosted.adapters) for hosted in map(HostedModel, sources)], settings)

    def switch(self, listings: list[Listing], settings: Settings) -> None:
        """New requests go to these from now on. Those that have begun stay where they are."""
        for hosted in self.served:
            hosted.is_retired = True
        self.listings, self.settings, self._named = listings, settings, dict[str, Hosted]()
        for model, entry, adapters in listings:
            model.entry, model.adapters = entry, adapters
            self._named |= dict.fromkeys((model.name, *entry.aliases), model) | adapters
        for hosted in self.served:
            hosted.is_retired = False

    def __iter__(self) -> Iterator[HostedModel]:
        return (listing.hosted for listing in self.listings)

    @property
    def served(self) -> list[Hosted]:
        """Each model, and after it its adapters."""
        return [hosted for listing in self.listings for hosted in listing.served]

    @property
    def default(self) -> HostedModel:
        if not self.listings:
            raise ModelNotFound("No model is served here.", "model")
        return self.listings[0].hosted

    def find(self, name: str | None) -> Hosted:
        """The name may be left out where there is nothing to choose."""
        if name in self._named:
            return self._named[name]
        served = ", ".join(hosted.name for hosted in self.served) or "none"
        if name:
            raise ModelNotFound(f"The model '{name[:200]}' is not served here. These are: {served}.", "model")
        if len(self.listings) > 1:
            raise InvalidRequest(f"'model' is required. Choose one of: {served}.", "model")
        return self.default

    async def describe(self, models: Iterable[HostedModel]) -> None:
        """Find out what they are, but do not wait long: the hub may be slow to send a config."""
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(hosted.describe() for hosted in models)), _DESCRIBE_SECONDS)

    async def family_that_does(self, hosted: Hosted, task: Task) -> AnyFamily:
        family = await hosted.family()
        if task not in family.tasks:
            raise await self._wrong_model(hosted, family.tasks, task)
        return family

    async def _wrong_model(self, hosted: Hosted, tasks: Sequence[Task], wanted: Task) -> WrongModel:
        await self.describe(self)
        able = [other.name for other in self if (known := other.known_description()) and wanted in known.tasks]
        return WrongModel(hosted.name, tasks, wanted, able)

    async def run(self, hosted: Hosted, requests: Sequence[TaskRequest]) -> AsyncGenerator[Progress, None]:
        """Closing the generator cancels the work. The requests all have one task."""
        task = requests[0].task
        async with AsyncExitStack() as held:
            while True:
                try:
                    family = await self.family_that_does(hosted, task)
                    context_length, choices = family.context_length, await prepare(family, requests)
                    yield Accepted(choices[0][0].dropped_turns, notices_of(choices))
                    lease = self.residency.lease(hosted, self.settings.load_timeout)
                    model, adapter = await held.enter_async_context(lease)
                    break
                except LoadError:
                    if not (stand_in := await self._stand_in_for(hosted)):
                        raise
                    held.enter_context((hosted := stand_in).admit())
            # Its files have changed meanwhile, or its cache has turned out small.
            if model.family is not family or family.context_length != context_length:
                if task not in model.family.tasks:
                    raise await self._wrong_model(hosted, model.family.tasks, task)
                choices = await prepare(model.family, requests)
                yield Accepted(choices[0][0].dropped_turns, notices_of(choices))
            yield Started()
            async with aclosing(stream(model, with_adapter(choices, adapter) if adapter else choices)) as events:
                async for index, event in events:
                    yield Produced(index, event)

    async def _stand_in_for(self, hosted: Hosted) -> Hosted | None:
        """What has its name now, if it has been replaced, or was itself a replacement that failed."""
        while hosted in self.on_trial:
            await asyncio.sleep(0.02)
        return self._named.get(hosted.name) if hosted.is_retired else None

    def must_be_loaded(self, hosted: HostedModel) -> bool:
        return hosted.entry.pinned

    async def load(self, hosted: Hosted) -> None:
        async with self.residency.lease(hosted, self.settings.load_timeout):
            pass

    async def unload(self, hosted: Hosted) -> None:
        await self.residency.unload(hosted, self.settings.drain_timeout)

    async def preload(self) -> bool:
        """Load the pinned models, and then those marked for it while there is room. Says whether to go on serving."""
        failures = 0
        for hosted in sorted((s for s in self if s.entry.pinned or s.entry.preload), key=lambda s: not s.entry.pinned):
            for adapter in hosted.adapters.values():
                with suppress(LoadError):
                    await adapter.check()  # so that the cache leaves room for it
            is_sound = await self._preload(hosted)
            adapters = hosted.adapters.values() if hosted.model else ()
            if not all([is_sound, *[await self._preload(adapter) for adapter in adapters]]) and hosted.entry.pinned:
                return False
            failures += not is_sound
        return failures < len(self.listings)

    async def _preload(self, hosted: Hosted) -> bool:
        """False if it failed, which has been logged."""
        if hosted.last_error:
            return False
        try:
            await hosted.base.make_plan()
            if hosted.is_pinned or self.residency.has_room_for(hosted):
                async with self.residency.lease(hosted, None):
                    pass
        except LoadError:
            return False
        return True

    async def maintain(self) -> None:
        """Runs until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for hosted in self:
                tasks.create_task(hosted.describe())
            while True:
                self.residency.tidy()
                await asyncio.sleep(_TIDY_SECONDS)

    def close(self) -> None:
        self.residency.close()
