"""The models behind one port."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from manymodal.core.errors import InvalidRequest, LoadError, ModelNotFound
from manymodal.core.request import Request
from manymodal.runtime.progress import Accepted, Produced, Progress, Started
from manymodal.runtime.residency import Residency
from manymodal.runtime.served import prepare
from manymodal.runtime.settings import Settings
from manymodal.runtime.slot import Slot
from manymodal.runtime.source import ModelSource

_TIDY_SECONDS = 0.25


class Catalog:
    def __init__(self, sources: Sequence[ModelSource], settings: Settings) -> None:
        self.settings = settings
        self._slots = [Slot(source) for source in sources]
        self._named = {name: slot for slot in self._slots for name in (slot.name, *slot.entry.aliases)}
        self._residency = Residency(self._slots, settings.max_loaded_models)
        self.default = self._slots[0]

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots)

    def find(self, name: str | None) -> Slot:
        """The name may be left out where there is nothing to choose."""
        if name in self._named:
            return self._named[name]
        served = ", ".join(slot.name for slot in self)
        if name:
            raise ModelNotFound(f"The model '{name[:200]}' is not served here. These are: {served}.", "model")
        if len(self._slots) > 1:
            raise InvalidRequest(f"'model' is required. Choose one of: {served}.", "model")
        return self.default

    async def run(self, slot: Slot, requests: Sequence[Request]) -> AsyncGenerator[Progress, None]:
        """Closing the generator cancels the work."""
        family = await slot.family()
        context_length, choices = family.context_length, await prepare(family, requests)
        yield Accepted(choices[0][0].dropped_turns)
        async with self._residency.lease(slot, self.settings.load_timeout) as model:
            if model.family is not family or family.context_length != context_length:  # its cache is small
                choices = await prepare(model.family, requests)
                yield Accepted(choices[0][0].dropped_turns)
            yield Started()
            async with aclosing(model.stream(choices)) as events:
                async for index, event in events:
                    yield Produced(index, event)

    def must_be_loaded(self, slot: Slot) -> bool:
        return slot.entry.pinned

    async def load(self, slot: Slot) -> None:
        async with self._residency.lease(slot, self.settings.load_timeout):
            pass

    async def unload(self, slot: Slot) -> None:
        await self._residency.unload(slot, self.settings.drain_timeout)

    async def preload(self) -> bool:
        """Load the pinned models, and then those marked for it while there is room. Says whether to go on serving."""
        failures = 0
        for slot in sorted((s for s in self if s.entry.pinned or s.entry.preload), key=lambda s: not s.entry.pinned):
            try:
                await slot.make_plan()
                if slot.entry.pinned or self._residency.has_room_for(slot):
                    async with self._residency.lease(slot, None):
                        pass
            except LoadError:  # the slot has logged it
                failures += 1
                if slot.entry.pinned:
                    return False
        return failures < len(self._slots)

    async def keep_house(self) -> None:
        """Runs until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for slot in self:
                tasks.create_task(slot.describe())
            while True:
                self._residency.tidy()
                await asyncio.sleep(_TIDY_SECONDS)

    def close(self) -> None:
        self._residency.close()
