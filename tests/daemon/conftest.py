import gc
import threading
from types import SimpleNamespace

import pytest

from manymodal.loading.chat import ChatLoader


class Loads:
    """Every load so far. One can be held at `gate`, or made to raise."""

    def __init__(self):
        self.names, self.errors, self.gate = [], [], threading.Event()
        self.gate.set()


@pytest.fixture
def loads(monkeypatch):
    seen, batched = Loads(), ChatLoader._batched

    def watched(source, *arguments):
        seen.names.append(source.entry.served_name)
        assert seen.gate.wait(30)
        if seen.errors:
            raise seen.errors.pop()
        return batched(source, *arguments)

    monkeypatch.setattr(ChatLoader, "_batched", watched)
    return seen


@pytest.fixture(scope="session")
def loras(tiny_text, tmp_path_factory):
    """Two adapters of one size for `tiny_text`, each with its folder and PEFT's model."""
    from tests.support.adapters import trained

    gc.freeze()  # or every load would look through all that PEFT imports
    folders = {name: tmp_path_factory.mktemp(name) for name in ("sql", "poet")}
    return {
        name: SimpleNamespace(folder=folder, model=trained(tiny_text, folder, seed=seed, r=16))
        for seed, (name, folder) in enumerate(folders.items())
    }
