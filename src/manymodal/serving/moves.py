"""Brings models and adapters into memory and takes them out, once residency has decided to."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine
from typing import Any

from manymodal.core.adapter import TakesAdapters
from manymodal.core.errors import InsufficientMemory, LoadError
from manymodal.loading import hardware
from manymodal.loading.source import LoadedModel
from manymodal.serving.background import Work
from manymodal.serving.hosted import Hosted, HostedAdapter, HostedModel
from manymodal.serving.resident import Lent

log = logging.getLogger(__name__)


def grant(hosted: Hosted) -> None:
    """Lend it to all who wait. An adapter's user is its base's too."""
    assert hosted.base.model
    lent = Lent(hosted.base.model, hosted.adapter if isinstance(hosted, HostedAdapter) else None)
    for waiter in hosted.waiters:
        if not waiter.done():
            waiter.set_result(lent)
            for used in {hosted, hosted.base}:
                used.users += 1
                used.last_started = time.monotonic()
    hosted.waiters.clear()


def fail(hosted: Hosted, error: LoadError) -> None:
    hosted.state = "unloaded"
    if isinstance(hosted, HostedModel):
        hosted.recovering = hosted.comes_back = False
    hosted.note_failure(error)
    hosted.refuse_waiters(error)


class Moves:
    """Each move changes the state at once, goes on in the background, and calls `settle` when it ends."""

    def __init__(self, active: Collection[Hosted], settle: Callable[[], None]) -> None:
        self._active, self._settle = active, settle
        self._tasks: set[asyncio.Task[None]] = set()

    def load(self, hosted: Hosted) -> None:
        """An adapter's base is loaded too, if need be."""
        if hosted.base.state == "unloaded":
            hosted.base.state = "loading"
            self._spawn(self._load(hosted.base))
        if isinstance(hosted, HostedAdapter):
            hosted.state = "loading"
            if hosted.base.model:
                self._start_attaching(hosted, hosted.base.model)

    def unload(self, hosted: Hosted, reason: str) -> None:
        """A base takes its adapters with it."""
        model = hosted.base.model
        assert model
        hosted.state, hosted.leave_for = "unloading", None
        if isinstance(hosted, HostedAdapter):
            self._spawn(self._detach(hosted, model, reason))
        else:
            hosted.model = None
            for adapter in (adapters := self._adapters_on(hosted)):
                adapter.state = "unloading"
            self._spawn(self._unload([*adapters, hosted], model, reason))

    def _adapters_on(self, base: HostedModel) -> list[HostedAdapter]:
        return [a for a in self._active if isinstance(a, HostedAdapter) and a.base is base and a.state != "unloaded"]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def move() -> None:
            try:
                await work
            finally:
                self._settle()

        self._tasks.add(task := asyncio.create_task(move()))
        task.add_done_callback(self._tasks.discard)

    async def _load(self, hosted: HostedModel) -> None:
        assert hosted.plan
        plan, start = hosted.plan._replace(footprint=hosted.footprint), time.monotonic()
        try:
            hosted.model = model = await Work(lambda: hosted.source.load(plan)).result()
        except LoadError as error:
            await Work(hardware.release_memory).result()
            fail(hosted, error)
            for adapter in self._adapters_on(hosted):
                fail(adapter, error)
            return
        hosted.recovering = hosted.comes_back = False
        seconds, engine = hosted.note_loaded(start), model.engine
        log.info("Loaded %s in %.1f s: engine %s, %s.", hosted.name, seconds, engine.name, engine.description)
        grant(hosted)
        for adapter in self._adapters_on(hosted):
            self._start_attaching(adapter, model)

    async def _unload(self, leaving: list[Hosted], model: LoadedModel, reason: str) -> None:
        def release() -> None:
            model.engine.close("The model was unloaded before this request had finished (--drain-timeout).")
            model.family.drop_caches()
            hardware.release_memory()

        try:
            await Work(release).result()
        finally:
            for hosted in leaving:
                hosted.note_unloaded(reason)

    def _start_attaching(self, hosted: HostedAdapter, model: LoadedModel) -> None:
        hosted.base.users += 1  # so that it stays until those who wait for the adapter have it
        self._spawn(self._attach(hosted, model))

    async def _attach(self, hosted: HostedAdapter, model: LoadedModel) -> None:
        base, start = hosted.base, time.monotonic()
        try:
            if not isinstance(model.engine, TakesAdapters):
                raise LoadError(
                    f"The adapter {hosted.name} cannot be served: {base.name} runs on the {model.engine.name} engine, "
                    "which takes no adapters. They need a model that generates text on the batched engine."
                )
            assert hosted.adapter
            await model.engine.attach(hosted.adapter)
        except Exception as cause:
            if base.model is not model:  # the base has gone meanwhile, and has settled its state
                hosted.refuse_waiters(cause)
            elif isinstance(cause, LoadError):
                fail(hosted, cause)
            else:
                kind = InsufficientMemory if hardware.is_out_of_memory(cause) else LoadError
                fail(hosted, kind(f"Cannot load the adapter {hosted.name}. {type(cause).__name__}: {cause}"))
        else:
            if base.model is model:
                log.info("Loaded the adapter %s on %s in %.1f s.", hosted.name, base.name, hosted.note_loaded(start))
                grant(hosted)
        finally:
            base.users -= 1

    async def _detach(self, hosted: HostedAdapter, model: LoadedModel, reason: str) -> None:
        try:
            if hosted.adapter and isinstance(model.engine, TakesAdapters):
                await model.engine.detach(hosted.adapter)
        finally:
            if hosted.base.model is model:
                hosted.note_unloaded(reason)
