"""Requests and changes at random, on models that are only sizes: every request ends rightly, within the budget."""

import asyncio
import random
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.adapter import Adapter
from manymodal.core.errors import InvalidRequest, LoadError
from manymodal.loading.footprint import Footprint
from manymodal.loading.loader import Plan
from manymodal.loading.source import LoadedModel, ModelSource
from manymodal.serving import catalog as catalog_module
from manymodal.serving import changes, moves
from manymodal.serving.catalog import Catalog
from manymodal.serving.editor import Editor

BUDGET = 100
REQUEST = SimpleNamespace(task="chat")


class Engine:
    name = description = "sized"

    def __init__(self, path, size, engines):
        self.path, self.size, self.engines = path, size, engines
        self.attached, self.is_alive = set(), True
        engines.append(self)
        self.note_peak()

    def note_peak(self):
        used = sum(e.size + sum(a.size for a in [*e.attached]) for e in [*self.engines] if e.is_alive)
        self.engines.peak = max(self.engines.peak, used)

    async def attach(self, adapter):
        await asyncio.sleep(0.001)
        if adapter.key.startswith(b"bad"):
            raise LoadError("It does not fit.")
        self.attached.add(adapter)
        self.note_peak()

    async def detach(self, adapter):
        await asyncio.sleep(0.001)
        self.attached.remove(adapter)

    def fault(self):
        return None

    def close(self, reason=""):
        self.is_alive = False


class Engines(list):
    peak = 0


class Sized(ModelSource):
    """A path is a word and a size. One whose word is "bad" fails only once it is loaded."""

    engines = None

    def version(self):
        return True

    def load_family(self):
        return SimpleNamespace(tasks=("chat",), context_length=9, description=True, drop_caches=lambda: None)

    def plan(self, family):
        weights = int(self.entry.model.split()[1])
        return Plan(family, Footprint(weights, 30, "cpu", BUDGET, cache_bounds=(5, 30)))

    def load(self, plan):
        if self.entry.model.startswith("bad"):
            raise LoadError("It is broken.")
        return LoadedModel("", plan.loader, Engine(self.entry.model, plan.footprint.total, self.engines))

    def read_adapter(self, name, path):
        return Adapter(name, path.encode(), int(path.split()[1]), {})


@dataclass
class Sampling:
    adapter: Adapter | None = None
    notices = ()


async def prepare(family, requests):
    return [(SimpleNamespace(dropped_turns=0, notices=()), Sampling())]


async def stream(model, choices):
    await asyncio.sleep(0.002)
    adapter = choices[0][1].adapter
    assert model.engine.is_alive and adapter in {None, *model.engine.attached}
    yield 0, (model.engine, adapter)


async def storm(draws):
    def path(*sizes):
        return f"{draws.choice(['bad', *'uvwxyz'])} {draws.choice(sizes)}"

    entries = [ModelEntry(model="u 10", name=name, adapters={f"{name}{i}": "v 8" for i in "12"}) for name in "abc"]
    settings = Settings(models=entries, load_timeout=20, admin_key="key")
    catalog = Catalog([Sized(entry, settings) for entry in entries], settings)
    editor, maintenance = Editor(catalog), asyncio.create_task(catalog.maintain())

    untried = set()  # bad ones that got in, since they were not needed and there was no room to try them

    async def ask():
        hosted = draws.choice(catalog.served)
        with hosted.admit():
            await asyncio.sleep(draws.random() / 300)
            try:
                *_, (_, (engine, adapter)) = [step async for step in catalog.run(hosted, [REQUEST])]
            except LoadError:
                assert hosted.base.name in untried or (hosted.is_retired and hosted is not hosted.base)
                return
        assert (adapter and adapter.name) == (None if hosted is hosted.base else hosted.name)
        assert engine.path == hosted.base.entry.model or hosted.base.is_retired

    async def client():
        for _ in range(25):
            if draws.random() < 0.2:  # it leaves early
                with suppress(TimeoutError):
                    await asyncio.wait_for(ask(), draws.random() / 200)
            else:
                await ask()

    async def operator():
        for _ in range(12):
            base, before = draws.choice("abc"), catalog.served
            try:
                match draws.randrange(4):
                    case 0:
                        await editor.patch_model(base, {"model": path(10, 30, 65)})
                    case 1:
                        await editor.put_adapter(base + draws.choice("123"), path(3, 8, 25), base, may_replace=True)
                    case 2:
                        await editor.remove(base + draws.choice("123"))
                    case 3:
                        await catalog.unload(draws.choice(before))
            except (LoadError, InvalidRequest):
                assert catalog.served == before
            untried.update(hosted.name for hosted in catalog if hosted.entry.model.startswith("bad"))

    await asyncio.gather(operator(), *(client() for _ in range(8)))
    for name in "abc":
        await editor.remove(name)
    async with asyncio.timeout(20):
        while catalog.residency.active:
            await asyncio.sleep(0.005)
    maintenance.cancel()


@pytest.mark.parametrize("seed", range(3))
def test_requests_and_changes_at_random(seed, monkeypatch):
    monkeypatch.setattr(Sized, "engines", engines := Engines())
    monkeypatch.setattr(changes, "ModelSource", Sized)
    monkeypatch.setattr(moves.hardware, "release_memory", lambda: None)
    monkeypatch.setattr(catalog_module, "_TIDY_SECONDS", 0.005)
    monkeypatch.setattr(catalog_module, "prepare", prepare)
    monkeypatch.setattr(catalog_module, "stream", stream)
    asyncio.run(storm(random.Random(seed)))
    assert BUDGET * 0.8 < engines.peak <= BUDGET
    assert not any(engine.is_alive for engine in engines)
