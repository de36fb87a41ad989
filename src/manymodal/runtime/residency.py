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

from manymodal.core.errors import EngineUnavailable, InsufficientMemory, LoadError
from manymodal.runtime import hardware
from manymodal.runtime.background import Work
from manymodal.runtime.served import AnyModel, ServedModel
from manymodal.runtime.slot import Slot
from manymodal.runtime.units import show_size

log = logging.getLogger(__name__)

_EVICTED = "evicted"
_SHUT_DOWN = "The server has been shut down."


def _eagerness_to_go(slot: Slot) -> tuple[int, float]:
    if slot.state == "unloading" or slot.leave_for:
        return 0, 0
    if slot.state == "loading":
        return 3, 0
    # A busy model is rated by when it last took a request, which stands still once it has been chosen.
    return (2, slot.last_started) if slot.users else (1, slot.last_finished)


class Residency:
    def __init__(self, slots: Sequence[Slot], most_loaded: int | None) -> None:
        self._slots = slots
        self._most_loaded = most_loaded or len(slots)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    @asynccontextmanager
    async def lease(self, slot: Slot, patience: float | None) -> AsyncIterator[AnyModel]:
        """The model, loaded if need be, and kept until the block ends."""
        granted: asyncio.Future[AnyModel] = asyncio.get_running_loop().create_future()
        try:
            await self._wait_for(slot, granted, patience)
            yield granted.result()
        finally:
            slot.waiters.pop(granted, None)
            if granted.done() and not granted.cancelled() and not granted.exception():
                slot.users -= 1
                slot.last_finished = time.monotonic()
            self._settle()

    async def unload(self, slot: Slot, deadline: float) -> None:
        """Its running requests have until the deadline. Those that come meanwhile load it again."""
        while slot.state == "loading":
            await asyncio.sleep(0.02)
        if slot.state == "unloaded":
            return
        unloads, give_up = slot.unloads.total(), time.monotonic() + deadline
        if slot.state == "loaded":
            slot.leave_for = "admin"
            self._settle()
        while slot.unloads.total() == unloads and not self._closed:
            if slot.state == "loaded" and time.monotonic() > give_up:
                self._start_unloading(slot, "admin")
            await asyncio.sleep(0.02)

    def has_room_for(self, slot: Slot) -> bool:
        return self._victims_for(slot) == []

    def tidy(self) -> None:
        """Unload what has been idle too long, and replace workers that have died."""
        for slot in self._slots:
            timeout = None if slot.entry.pinned or slot.requests_in_flight else slot.entry.idle_timeout
            if (
                slot.state == "loaded"
                and timeout
                and not slot.users
                and time.monotonic() - slot.last_finished > timeout
            ):
                slot.leave_for = "idle"
        self._settle()

    def close(self) -> None:
        self._closed = True
        for slot in self._slots:
            self._refuse_waiters(slot, EngineUnavailable(_SHUT_DOWN))
            if slot.model:
                slot.model.engine.close()

    async def _wait_for(self, slot: Slot, granted: asyncio.Future[AnyModel], patience: float | None) -> None:
        try:
            async with asyncio.timeout(patience):
                if slot.state == "unloaded" and not slot.waiters:
                    await slot.make_plan()
                if self._closed:
                    raise EngineUnavailable(_SHUT_DOWN)
                slot.waiters[granted] = time.monotonic()
                self._settle()
                await granted
        except TimeoutError:
            cause = (
                "still loading" if slot.state == "loading" or not slot.plan else "waiting for a busy model to make way"
            )
            raise EngineUnavailable(f"{slot.name} is {cause} after {patience:g} s (--load-timeout).") from None

    def _settle(self) -> None:
        if self._closed:
            return
        for slot in self._slots:
            if slot.state == "loaded" and slot.model and not slot.model.engine.is_alive:
                slot.recovering = True
                self._start_unloading(slot, "died")
        victims = self._start_loads()
        for slot in self._slots:
            reason = slot.leave_for or (_EVICTED if slot in victims else None)
            if slot.state == "loaded" and not reason:
                self._grant(slot)
            elif slot.state == "loaded" and reason and not slot.users:
                self._start_unloading(slot, reason)

    def _start_loads(self) -> list[Slot]:
        """Returns the models that must go before the next one can start."""
        wanted = [slot for slot in self._slots if slot.state == "unloaded" and (slot.waiters or slot.recovering)]
        for slot in sorted(wanted, key=lambda slot: min(slot.waiters.values(), default=0)):
            victims = self._victims_for(slot)
            if victims:
                return victims
            if victims is None:
                self._fail(slot, self._no_room_beside_pinned(slot))
            else:
                slot.state = "loading"
                self._spawn(self._load(slot))
        return []

    def _victims_for(self, slot: Slot) -> list[Slot] | None:
        """None if even all of them would not be enough."""
        need, staying = slot.footprint, [other for other in self._slots if other.state != "unloaded"]
        candidates = sorted((s for s in staying if not s.entry.pinned or s.state == "unloading"), key=_eagerness_to_go)
        victims: list[Slot] = []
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

    def _no_room_beside_pinned(self, slot: Slot) -> LoadError:
        pinned = [other for other in self._slots if other.entry.pinned and other.state != "unloaded"]
        held = ", ".join(f"{other.name} ({show_size(other.footprint.total)})" for other in pinned)
        return InsufficientMemory(
            f"{slot.name} needs {show_size(slot.footprint.total)} of a budget of {show_size(slot.footprint.budget)}, "
            f"and does not fit beside the pinned {held}. Raise --memory-budget, or pin less."
        )

    def _grant(self, slot: Slot) -> None:
        assert slot.model
        for waiter in slot.waiters:
            if not waiter.done():
                waiter.set_result(slot.model)
                slot.users += 1
                slot.last_started = time.monotonic()
        slot.waiters.clear()

    def _fail(self, slot: Slot, error: LoadError) -> None:
        slot.state, slot.recovering = "unloaded", False
        slot.note_failure(error)
        self._refuse_waiters(slot, error)

    def _refuse_waiters(self, slot: Slot, error: Exception) -> None:
        for waiter in slot.waiters:
            if not waiter.done():
                waiter.set_exception(error)
        slot.waiters.clear()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _load(self, slot: Slot) -> None:
        assert slot.plan
        plan, start = slot.plan, time.monotonic()
        try:
            slot.model = await Work(lambda: slot.source.load(plan)).result()
        except LoadError as error:
            await Work(hardware.release_memory).result()
            self._fail(slot, error)
        else:
            slot.state, slot.recovering, slot.last_error = "loaded", False, None
            slot.last_finished = time.monotonic()
            slot.loads["ok"] += 1
            slot.load_seconds += (seconds := slot.last_finished - start)
            engine = slot.model.engine
            log.info("Loaded %s in %.1f s: engine %s, %s.", slot.name, seconds, engine.name, engine.description)
            self._grant(slot)
        self._settle()

    def _start_unloading(self, slot: Slot, reason: str) -> None:
        assert slot.model
        model, slot.model, slot.state, slot.leave_for = slot.model, None, "unloading", None

        def release() -> None:
            model.engine.close("The model was unloaded before this request had finished (--drain-timeout).")
            if isinstance(model, ServedModel):
                model.family.media.forget()
            hardware.release_memory()

        async def unload() -> None:
            try:
                await Work(release).result()
            finally:
                slot.state = "unloaded"
                slot.unloads[reason] += 1
                log.info("Unloaded %s: %s.", slot.name, reason)
                self._settle()

        self._spawn(unload())
