"""Decides which models are in memory.

There are no locks. After every change, `_settle` looks at the whole state and starts what can start. Loads get room in
the order that they were asked for, a model that must make way takes no new requests, and a model that has just loaded
serves all who waited for it before it can be told to go. So everybody's turn comes.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any

from manymodal.config.units import show_size
from manymodal.core.errors import EngineUnavailable, InsufficientMemory, LoadError
from manymodal.loading import hardware
from manymodal.loading.source import LoadedModel
from manymodal.serving.background import Work
from manymodal.serving.hosted import HostedModel

log = logging.getLogger(__name__)

_EVICTED = "evicted"
_SHUT_DOWN = "The server has been shut down."


def _eagerness_to_go(hosted: HostedModel) -> tuple[int, float]:
    if hosted.state == "unloading" or hosted.leave_for:
        return 0, 0
    if hosted.state == "loading":
        return 3, 0
    # A busy model is rated by when it last took a request, which stands still once it has been chosen.
    return (2, hosted.last_started) if hosted.users else (1, hosted.last_finished)


class Residency:
    def __init__(self, models: Sequence[HostedModel], most_loaded: int | None) -> None:
        self._models = models
        self._most_loaded = most_loaded or len(models)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    @asynccontextmanager
    async def lease(self, hosted: HostedModel, patience: float | None) -> AsyncIterator[LoadedModel]:
        """The model, loaded if need be, and kept until the block ends."""
        granted: asyncio.Future[LoadedModel] = asyncio.get_running_loop().create_future()
        try:
            await self._wait_for(hosted, granted, patience)
            yield granted.result()
        finally:
            hosted.waiters.pop(granted, None)
            if granted.done() and not granted.cancelled() and not granted.exception():
                hosted.users -= 1
                hosted.last_finished = time.monotonic()
            self._settle()

    async def unload(self, hosted: HostedModel, deadline: float) -> None:
        """Its running requests have until the deadline. Those that come meanwhile load it again."""
        while hosted.state == "loading":
            await asyncio.sleep(0.02)
        if hosted.state == "unloaded":
            return
        unloads, give_up = hosted.unloads.total(), time.monotonic() + deadline
        if hosted.state == "loaded":
            hosted.leave_for = "admin"
            self._settle()
        while hosted.unloads.total() == unloads and not self._closed:
            if hosted.state == "loaded" and time.monotonic() > give_up:
                self._start_unloading(hosted, "admin")
            await asyncio.sleep(0.02)

    def has_room_for(self, hosted: HostedModel) -> bool:
        return self._victims_for(hosted) == []

    def tidy(self) -> None:
        """Unload what has been idle too long, and replace workers that have died."""
        for hosted in self._models:
            timeout = None if hosted.entry.pinned or hosted.requests_in_flight else hosted.entry.idle_timeout
            if (
                hosted.state == "loaded"
                and timeout
                and not hosted.users
                and time.monotonic() - hosted.last_finished > timeout
            ):
                hosted.leave_for = "idle"
        self._settle()

    def close(self) -> None:
        self._closed = True
        for hosted in self._models:
            self._refuse_waiters(hosted, EngineUnavailable(_SHUT_DOWN))
            if hosted.model:
                hosted.model.engine.close()

    async def _wait_for(
        self, hosted: HostedModel, granted: asyncio.Future[LoadedModel], patience: float | None
    ) -> None:
        try:
            async with asyncio.timeout(patience):
                if hosted.state == "unloaded" and not hosted.waiters:
                    await hosted.make_plan()
                if self._closed:
                    raise EngineUnavailable(_SHUT_DOWN)
                hosted.waiters[granted] = time.monotonic()
                self._settle()
                await granted
        except TimeoutError:
            cause = (
                "still loading"
                if hosted.state == "loading" or not hosted.plan
                else "waiting for a busy model to make way"
            )
            raise EngineUnavailable(f"{hosted.name} is {cause} after {patience:g} s (--load-timeout).") from None

    def _settle(self) -> None:
        if self._closed:
            return
        for hosted in self._models:
            if hosted.state == "loaded" and hosted.model and not hosted.model.engine.is_alive:
                hosted.recovering = True
                self._start_unloading(hosted, "died")
        victims = self._start_loads()
        for hosted in self._models:
            reason = hosted.leave_for or (_EVICTED if hosted in victims else None)
            if hosted.state == "loaded" and not reason:
                self._grant(hosted)
            elif hosted.state == "loaded" and reason and not hosted.users:
                self._start_unloading(hosted, reason)

    def _start_loads(self) -> list[HostedModel]:
        """Returns the models that must go before the next one can start."""
        wanted = [
            hosted for hosted in self._models if hosted.state == "unloaded" and (hosted.waiters or hosted.recovering)
        ]
        for hosted in sorted(wanted, key=lambda hosted: min(hosted.waiters.values(), default=0)):
            victims = self._victims_for(hosted)
            if victims:
                return victims
            if victims is None:
                self._fail(hosted, self._no_room_beside_pinned(hosted))
            else:
                hosted.state = "loading"
                self._spawn(self._load(hosted))
        return []

    def _victims_for(self, hosted: HostedModel) -> list[HostedModel] | None:
        """None if even all of them would not be enough."""
        need, staying = hosted.footprint, [other for other in self._models if other.state != "unloaded"]
        candidates = sorted((s for s in staying if not s.entry.pinned or s.state == "unloading"), key=_eagerness_to_go)
        victims: list[HostedModel] = []
        while True:
            used = sum(other.footprint.total for other in staying if other.footprint.device == need.device)
            too_big = used + need.total > need.budget
            if not too_big and len(staying) < self._most_loaded:
                return victims
            useful = (s for s in candidates if s in staying and (s.footprint.device == need.device or not too_big))
            if (victim := next(useful, None)) is None:
                return None
            staying.remove(victim)
            victims.append(victim)

    def _no_room_beside_pinned(self, hosted: HostedModel) -> LoadError:
        pinned = [other for other in self._models if other.entry.pinned and other.state != "unloaded"]
        need = hosted.footprint
        held = ", ".join(f"{other.name} ({show_size(other.footprint.total)})" for other in pinned)
        return InsufficientMemory(
            f"{hosted.name} needs {show_size(need.total)} of a budget of {show_size(need.budget)}, "
            f"and does not fit beside the pinned {held}. Raise --memory-budget, or pin less."
        )

    def _grant(self, hosted: HostedModel) -> None:
        assert hosted.model
        for waiter in hosted.waiters:
            if not waiter.done():
                waiter.set_result(hosted.model)
                hosted.users += 1
                hosted.last_started = time.monotonic()
        hosted.waiters.clear()

    def _fail(self, hosted: HostedModel, error: LoadError) -> None:
        hosted.state, hosted.recovering = "unloaded", False
        hosted.note_failure(error)
        self._refuse_waiters(hosted, error)

    def _refuse_waiters(self, hosted: HostedModel, error: Exception) -> None:
        for waiter in hosted.waiters:
            if not waiter.done():
                waiter.set_exception(error)
        hosted.waiters.clear()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _load(self, hosted: HostedModel) -> None:
        assert hosted.plan
        plan, start = hosted.plan, time.monotonic()
        try:
            hosted.model = await Work(lambda: hosted.source.load(plan)).result()
        except LoadError as error:
            await Work(hardware.release_memory).result()
            self._fail(hosted, error)
        else:
            hosted.state, hosted.recovering, hosted.last_error = "loaded", False, None
            hosted.last_finished = time.monotonic()
            hosted.loads["ok"] += 1
            hosted.load_seconds += (seconds := hosted.last_finished - start)
            engine = hosted.model.engine
            log.info("Loaded %s in %.1f s: engine %s, %s.", hosted.name, seconds, engine.name, engine.description)
            self._grant(hosted)
        self._settle()

    def _start_unloading(self, hosted: HostedModel, reason: str) -> None:
        assert hosted.model
        model, hosted.model, hosted.state, hosted.leave_for = hosted.model, None, "unloading", None

        def release() -> None:
            model.engine.close("The model was unloaded before this request had finished (--drain-timeout).")
            model.family.drop_caches()
            hardware.release_memory()

        async def unload() -> None:
            try:
                await Work(release).result()
            finally:
                hosted.state = "unloaded"
                hosted.unloads[reason] += 1
                log.info("Unloaded %s: %s.", hosted.name, reason)
                self._settle()

        self._spawn(unload())
