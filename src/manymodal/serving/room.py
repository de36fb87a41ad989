"""Works out what must leave memory for a model or an adapter to come in. Nothing here changes any state."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from manymodal.config.settings import Settings
from manymodal.config.units import show_size
from manymodal.core.errors import InsufficientMemory
from manymodal.loading.footprint import Footprint
from manymodal.serving.hosted import Hosted, HostedAdapter, HostedModel

# Where the budget has nothing else to give, a cache gives up so much for its known adapters, and for those to come.
_MOST_FOR_ADAPTERS = 1 / 4
_SPARE_FOR_ADAPTERS = 1 / 16


def _eagerness_to_go(hosted: Hosted) -> tuple[int, float]:
    if hosted.state == "unloading" or hosted.leave_for or hosted.is_retired:
        return 0, 0
    if hosted.state == "loading":
        return 4, 0
    if hosted.users:  # it is rated by when it last took a request, which stands still once it has been chosen
        return 3, hosted.last_started
    return 1 if isinstance(hosted, HostedAdapter) else 2, hosted.last_finished  # an adapter is quick to bring back


@dataclass(frozen=True)
class Room:
    active: Collection[Hosted]  # those that are in memory or waited for
    settings: Settings

    def footprint_of(self, base: HostedModel) -> Footprint:
        """If it were loaded now. A cache that would fill the budget leaves some of it to adapters."""
        assert base.plan
        planned, family = base.plan.footprint, base.known_family()
        sizes = [a.size for a in {*base.adapters.values(), *self.active} if a.base is base and a is not base]
        if not family or "chat" not in family.tasks:
            return planned
        spare = planned.cache * _SPARE_FOR_ADAPTERS if self.settings.admin_key or 0 in sizes else 0
        wanted = max([int(min(sum(sizes) + spare, planned.cache * _MOST_FOR_ADAPTERS)), *sizes])
        pinned = sum(other.size for other in self._pinned_beside(base) if other.footprint.device == planned.device)
        lacking = min(wanted, planned.total + wanted + pinned - planned.budget)
        return replace(planned, cache=planned.cache - max(0, min(lacking, planned.cache - planned.cache_bounds[0])))

    def victims_for(self, hosted: Hosted) -> list[Hosted] | None:
        """None if even all of them would not be enough."""
        base = hosted.base
        if base.state == "unloaded":
            return self._victims(hosted, self.footprint_of(base))
        victims = self._victims(hosted, base.footprint)
        if victims is None and self._victims(hosted, self.footprint_of(base)) is not None:
            return [base]  # it comes back with a smaller cache
        return victims

    def _victims(self, hosted: Hosted, need: Footprint) -> list[Hosted] | None:
        staying = [other for other in self.active if other.state != "unloaded" and other not in (hosted, hosted.base)]
        candidates = sorted((s for s in staying if not s.is_pinned or s.state == "unloading"), key=_eagerness_to_go)
        free = need.budget - need.total - (0 if hosted is hosted.base else hosted.size)
        victims: list[Hosted] = []
        while True:
            neighbours = [other for other in staying if other.base.footprint.device == need.device]
            models = [other for other in staying if other is other.base]
            too_big = sum(other.size for other in neighbours) > free
            if not too_big and len(models) < (self.settings.max_loaded_models or len(models) + 1):
                return victims
            if (victim := next((s for s in candidates if s in (neighbours if too_big else models)), None)) is None:
                return None
            staying = [other for other in staying if victim not in (other, other.base)]
            victims.append(victim)

    def refusal(self, hosted: Hosted) -> InsufficientMemory:
        need = self.footprint_of(hosted.base)
        held = ", ".join(f"{other.name} ({show_size(other.size)})" for other in self._pinned_beside(hosted.base))
        if hosted is hosted.base:
            return InsufficientMemory(
                f"{hosted.name} needs {show_size(need.total)} of a budget of {show_size(need.budget)}, "
                f"and does not fit beside the pinned {held}. Raise --memory-budget, or pin less."
            )
        return InsufficientMemory(
            f"The adapter {hosted.name} needs {show_size(hosted.size)} of a budget of {show_size(need.budget)}, and "
            f"does not fit beside its base {hosted.base.name} ({show_size(need.total)})"
            f"{held and f' and the pinned {held}'}. Raise --memory-budget, or give the base a smaller cache."
        )

    def _pinned_beside(self, base: HostedModel) -> list[HostedModel]:
        return [s.base for s in self.active if s.is_pinned and s.state != "unloaded" and s is not base]
