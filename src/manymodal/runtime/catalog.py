"""The models behind one port."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, suppress
from typing import Any, cast

from manymodal.core.errors import EngineUnavailable, InvalidRequest, LoadError, ModelNotFound
from manymodal.core.jobs import Job, WrongModel
from manymodal.core.request import Request
from manymodal.families.base import Family
from manymodal.families.specialist import AnyFamily, Specialist, SpecialistRequest
from manymodal.runtime.progress import Accepted, Produced, Progress, Started
from manymodal.runtime.residency import Residency
from manymodal.runtime.served import AnyRequest, ServedModel, description_of, job_of, prepare, prepare_for_specialist
from manymodal.runtime.settings import Settings
from manymodal.runtime.slot import Slot
from manymodal.runtime.source import ModelSource

_TIDY_SECONDS = 0.25
_DESCRIBE_SECONDS = 3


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

    async def describe(self, slots: Sequence[Slot]) -> None:
        """Find out what they are, but do not wait long: the hub may be slow to send a config."""
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(slot.describe() for slot in slots)), _DESCRIBE_SECONDS)

    async def family_that_does(self, slot: Slot, job: Job) -> AnyFamily:
        family = await slot.family()
        if job not in (jobs := description_of(family).jobs):
            raise await self._wrong_model(slot, jobs, job)
        return family

    async def _wrong_model(self, slot: Slot, jobs: Sequence[Job], wanted: Job) -> WrongModel:
        await self.describe(self._slots)
        able = [other.name for other in self if (known := other.known_description()) and wanted in known.jobs]
        return WrongModel(slot.name, jobs, wanted, able)

    async def run(self, slot: Slot, requests: Sequence[AnyRequest]) -> AsyncGenerator[Progress, None]:
        """Closing the generator cancels the work. Only a chat model is given more than one request."""
        family = await self.family_that_does(slot, job_of(requests[0]))
        if isinstance(family, Family):
            steps = self._generate(slot, family, cast(Sequence[Request], requests))
        else:
            steps = self._consult(slot, family, cast(SpecialistRequest, requests[0]))
        async with aclosing(steps):
            async for step in steps:
                yield step

    async def _consult(
        self, slot: Slot, family: Specialist[Any, Any], request: SpecialistRequest
    ) -> AsyncGenerator[Progress, None]:
        inputs = await prepare_for_specialist(family, request)
        yield Accepted(0)
        async with self._residency.lease(slot, self.settings.load_timeout) as model:
            if model.family is not family:
                raise EngineUnavailable(f"The files of {slot.name} changed while this request was being read.")
            yield Started()
            async with aclosing(family.build_streaming_iter(model.engine, inputs)) as events:
                async for event in events:
                    yield Produced(0, event)

    async def _generate(
        self, slot: Slot, family: Family, requests: Sequence[Request]
    ) -> AsyncGenerator[Progress, None]:
        context_length, choices = family.context_length, await prepare(family, requests)
        yield Accepted(choices[0][0].dropped_turns)
        async with self._residency.lease(slot, self.settings.load_timeout) as model:
            if not isinstance(model, ServedModel):
                raise await self._wrong_model(slot, model.family.jobs, "chat")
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
