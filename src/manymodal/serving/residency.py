"""Decides which models and adapters are in memory.

There are no locks. After every change, `_settle` looks at the whole state and starts what can start. Loads get room in
the order that they were asked for, one that must make way takes no new requests, and one that has just loaded serves
all who waited for it before it can be told to go. A request that waits holds nothing. So everybody's turn comes.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from manymodal.config.settings import Settings
from manymodal.core.errors import EngineUnavailable
from manymodal.serving.hosted import Hosted, HostedAdapter, HostedModel
from manymodal.serving.moves import Moves, fail, grant
from manymodal.serving.resident import Lent
from manymodal.serving.room import Room

_SHUT_DOWN = "The server has been shut down."


def _is_wanted(hosted: Hosted) -> bool:
    return bool(hosted.waiters) or (isinstance(hosted, HostedModel) and hosted.comes_back and not hosted.is_retired)


class Residency:
    def __init__(self, settings: Settings) -> None:
        self.active: list[Hosted] = []  # those that are in memory or waited for, whether or not they are in the catalog
        self._room = Room(self.active, settings)
        self._moves = Moves(self.active, self._settle)
        self._closed = False

    @property
    def models(self) -> list[HostedModel]:
        return [hosted for hosted in self.active if isinstance(hosted, HostedModel)]

    @asynccontextmanager
    async def lease(self, hosted: Hosted, patience: float | None) -> AsyncIterator[Lent]:
        """The model, with the adapter if it is one, loaded if need be and kept until the block ends."""
        granted: asyncio.Future[Lent] = asyncio.get_running_loop().create_future()
        try:
            await self._wait_for(hosted, granted, patience)
            yield granted.result()
        finally:
            hosted.waiters.pop(granted, None)
            if granted.done() and not granted.cancelled() and not granted.exception():
                for used in {hosted, hosted.base}:
                    used.users -= 1
                    used.last_finished = time.monotonic()
            if isinstance(hosted, HostedAdapter):
                hosted.let_go()
            self._settle()

    async def unload(self, hosted: Hosted, deadline: float) -> None:
        """A model's running requests have until the deadline, and an adapter's finish. Later ones load it again."""
        while hosted.state == "loading":
            await asyncio.sleep(0.02)
        if hosted.state == "unloaded":
            return
        unloads, give_up = hosted.unloads.total(), time.monotonic() + deadline
        if hosted.state == "loaded":
            hosted.leave_for = "admin"
            self._settle()
        while hosted.unloads.total() == unloads and not self._closed:
            if hosted is hosted.base and hosted.state == "loaded" and time.monotonic() > give_up:
                self._moves.unload(hosted, "admin")
            await asyncio.sleep(0.02)

    def has_room_for(self, hosted: Hosted) -> bool:
        return hosted.state != "unloaded" or self._room.victims_for(hosted) == []

    def tidy(self) -> None:
        """Unload what has been idle too long or has left the catalog, and replace workers that have died."""
        for hosted in self.models:
            timeout = None if hosted.is_pinned or hosted.requests_in_flight else hosted.entry.idle_timeout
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
        for hosted in self.active:
            hosted.refuse_waiters(EngineUnavailable(_SHUT_DOWN))
            if isinstance(hosted, HostedModel) and hosted.model:
                hosted.model.engine.close()

    async def _wait_for(self, hosted: Hosted, granted: asyncio.Future[Lent], patience: float | None) -> None:
        base = hosted.base
        try:
            async with asyncio.timeout(patience):
                await hosted.make_plan()
                if self._closed:
                    raise EngineUnavailable(_SHUT_DOWN)
                hosted.waiters[granted] = time.monotonic()
                self._settle(hosted)
                await granted
        except TimeoutError:
            cause = "waiting for a busy model to make way"
            if hosted.download or base.download:
                cause = "still downloading"
            elif "loading" in (hosted.state, base.state) or granted not in hosted.waiters:
                cause = "still loading"
            raise EngineUnavailable(f"{hosted.name} is {cause} after {patience:g} s (--load-timeout).") from None

    def _settle(self, newcomer: Hosted | None = None) -> None:
        if self._closed:
            return
        if newcomer and newcomer not in self.active:
            self.active.append(newcomer)
        for model in self.models:
            if model.state == "loaded" and model.model and not model.model.engine.is_alive:
                model.recovering = model.comes_back = True
                self._moves.unload(model, "died")
        victims = self._start_loads()
        for hosted in [hosted for hosted in self.active if hosted.waiters or not hosted.users]:
            if hosted.state != "loaded":
                continue
            if reason := self._reason_to_go(hosted, victims):
                if not hosted.users:
                    hosted.base.comes_back |= hosted.is_pinned
                    self._moves.unload(hosted, reason)
            elif hosted.waiters and not self._reason_to_go(hosted.base, victims):
                grant(hosted)
        for hosted in [hosted for hosted in self.active if hosted.state == "unloaded" and not _is_wanted(hosted)]:
            self.active.remove(hosted)
            if isinstance(hosted, HostedAdapter):
                hosted.let_go()

    def _reason_to_go(self, hosted: Hosted, victims: list[Hosted]) -> str | None:
        if hosted.leave_for or not hosted.is_retired:
            return hosted.leave_for or ("evicted" if hosted in victims else None)
        # It gets no new requests, so it can stay for those it has, unless they are themselves waiting for room.
        held_up = sum(len(a.waiters) for a in self.active if a.base is hosted and a.state == "unloaded")
        return None if hosted.waiters or hosted.requests_in_flight > held_up * (hosted in victims) else "admin"

    def _start_loads(self) -> list[Hosted]:
        """Returns those that must go before the next one can start. Retired ones come before their successors."""
        wanted = [hosted for hosted in self.active if hosted.state == "unloaded" and _is_wanted(hosted)]
        for hosted in sorted(wanted, key=lambda s: (not s.is_retired, min(s.waiters.values(), default=0))):
            base = hosted.base
            if hosted.state != "unloaded" or base.state == "unloading" or base.leave_for:
                continue
            victims = self._room.victims_for(hosted)
            if victims:
                return victims
            if victims is None:
                fail(hosted, self._room.refusal(hosted))
                continue
            if base.state == "unloaded":
                base.footprint = self._room.footprint_of(base)
                self.active += [] if base in self.active else [base]
            self._moves.load(hosted)
        return []
