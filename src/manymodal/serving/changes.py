"""Takes a catalog that is serving from one list of entries to another, all at once or not at all.

What is new is first read and checked, which may mean a download. It is then loaded beside the old, if it is on disk
and there is room. Only then do the names switch. What can be loaded only in another's place is loaded after that,
and if that fails the names switch back, taking with them the requests that came meanwhile.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.adapter import TakesAdapters
from manymodal.core.errors import ApiError, LoadError
from manymodal.loading.gpu_check import check_gpu
from manymodal.loading.source import ModelSource
from manymodal.serving.catalog import Catalog, Listing
from manymodal.serving.hosted import Hosted, HostedAdapter, HostedModel

log = logging.getLogger(__name__)

# These change while the model stays loaded.
_LIGHT_KEYS = {"name", "aliases", "adapters", "pinned", "preload", "idle_timeout", "max_num_queued_reqs"}


def _can_serve(listing: Listing, entry: ModelEntry) -> bool:
    old, model = listing.entry, listing.hosted.model
    if entry.adapters and not old.adapters and not (model and isinstance(model.engine, TakesAdapters)):
        return False  # adapters have a say in the choice of engine
    is_same = old.model_dump(exclude=_LIGHT_KEYS) == entry.model_dump(exclude=_LIGHT_KEYS)
    return is_same and old.served_name == entry.served_name


def _served(listings: Sequence[Listing]) -> list[Hosted]:
    return [hosted for listing in listings for hosted in listing.served]


def _summary(before: Sequence[Listing], after: Sequence[Listing]) -> dict[str, list[str]]:
    def by_name(listings: Sequence[Listing]) -> dict[str, object]:
        models = {s.hosted.name: (s.hosted, s.entry.model_dump(exclude={"name", "adapters"})) for s in listings}
        return {hosted.name: models.get(hosted.name, hosted) for hosted in _served(listings)}

    old, new = by_name(before), by_name(after)
    return {
        "added": [name for name in new if name not in old],
        "changed": [name for name in new if name in old and new[name] != old[name]],
        "removed": [name for name in old if name not in new],
    }


class Change:
    def __init__(self, catalog: Catalog, edit: Callable[[], Settings], afresh: Collection[str] = ()) -> None:
        """`edit` gives the settings to go to, from the catalog as it is.

        The names in `afresh` follow their files as those are now. An adapter that is named without its base is loaded.
        """
        self._catalog, self._edit, self._afresh = catalog, edit, afresh
        self._checked: list[Listing] = []

    async def apply(self, turn: asyncio.Lock) -> dict[str, list[str]]:
        """Returns the names that were added, changed and removed."""
        await self._check(self._edit())  # before its turn, so that a download holds up no other change
        async with turn:
            await self._check(settings := self._edit())
            summary = _summary(self._catalog.listings, self._checked)
            await self._commit(self._checked, settings)
        if told := "; ".join(f"{verb} {', '.join(names)}" for verb, names in summary.items() if names):
            log.info("The catalog has changed: %s.", told)
        return summary

    @contextmanager
    def _pending(self, hosted: Hosted) -> Iterator[None]:
        is_new = hosted not in self._catalog.served
        self._catalog.pending += [hosted] * is_new
        try:
            yield
        finally:
            if is_new:
                self._catalog.pending.remove(hosted)

    async def _check(self, settings: Settings) -> None:
        self._checked = [await self._listing(settings.completed(entry), settings) for entry in settings.models]

    async def _listing(self, entry: ModelEntry, settings: Settings) -> Listing:
        current = [s for s in self._catalog.listings if not (s.hosted.name in self._afresh and s.hosted.is_stale)]
        able = [listing for listing in (*current, *self._checked) if _can_serve(listing, entry)]
        hosted = able[0].hosted if able else await self._new_model(entry, settings)
        known = {(a.name, a.path): a for s in able if s.hosted is hosted for a in s.adapters.values()}
        adapters = {}
        for name, path in entry.adapters.items():
            adapter = known.get((name, path))
            if adapter is None or (name in self._afresh and adapter in self._catalog.served):
                with self._pending(adapter := HostedAdapter(hosted, name, path)):
                    await adapter.check()
            adapters[name] = adapter
        if not able:
            hosted.adapters = adapters
        # Otherwise a hub's weights are left for the first request, as they are at start-up.
        is_new = not able or any(adapter not in known.values() for adapter in adapters.values())
        is_at_hand = is_new and (entry.preload or hosted.source.is_on_disk(hosted.known_family()))
        if not hosted.plan and (is_at_hand or self._is_needed(entry)):
            with self._pending(hosted):
                await hosted.make_plan()
        return Listing(hosted, entry, adapters)

    async def _new_model(self, entry: ModelEntry, settings: Settings) -> HostedModel:
        with self._pending(hosted := HostedModel(ModelSource(entry, settings))):
            await hosted.in_background(lambda: check_gpu([entry], settings)).result()
            await hosted.family()
        return hosted

    def _is_needed(self, entry: ModelEntry) -> bool:
        """Whether it has to be in memory afterwards."""
        in_memory = {hosted.name for hosted in self._catalog if hosted.state in ("loading", "loaded")}
        for_an_adapter = entry.served_name not in self._afresh and any(name in entry.adapters for name in self._afresh)
        return entry.pinned or entry.served_name in in_memory or for_an_adapter

    async def _commit(self, listings: list[Listing], settings: Settings) -> None:
        catalog = self._catalog
        before, old_settings, served = catalog.listings, catalog.settings, set(catalog.served)
        loaded = [hosted for hosted in catalog if hosted.model]
        try:
            later = await self._load_beside_the_old(listings, served)
            catalog.switch(listings, settings)
            catalog.on_trial = set(catalog.served) - served
            for hosted in (*(hosted for hosted in catalog if hosted.is_pinned and not hosted.model), *later):
                await catalog.load(hosted)
        except BaseException:
            catalog.switch(before, old_settings)
            catalog.on_trial = set()
            for hosted in _served(listings):
                hosted.is_retired = hosted not in served
            for hosted in (hosted for hosted in loaded if not hosted.model):
                with suppress(LoadError, ApiError):
                    await catalog.load(hosted)
            raise
        catalog.on_trial = set()
        for hosted in catalog:
            if hosted.source.entry != hosted.entry or len(before) != len(listings):
                hosted.plan_again_from(ModelSource(hosted.entry, settings))

    async def _load_beside_the_old(self, listings: list[Listing], served: set[Hosted]) -> list[Hosted]:
        """Returns those that must load, but for which the old ones must first make way."""
        catalog, later, names = self._catalog, list[Hosted](), {hosted.name for hosted in served}
        for listing in sorted(listings, key=lambda listing: not listing.entry.pinned):
            model, entry, _ = listing
            is_needed = self._is_needed(entry)
            new = [hosted for hosted in listing.served if hosted not in served]
            for hosted in new if model.plan else ():
                if catalog.residency.has_room_for(hosted) or (is_needed and (model.model or model in served)):
                    with self._pending(hosted):
                        await catalog.load(hosted)
                elif is_needed:
                    later.append(hosted)
                elif hosted is model and model.name in names:  # or a bad one would take the place of one that works
                    later.insert(0, hosted)  # first, so that it evicts none that are needed
            if model in new and not (is_needed or entry.preload):
                await catalog.unload(model)  # it was loaded only because some faults show no sooner
        return later
