import bitsandbytes  # noqa: F401  it must not find the emulated GPU as it is imported
import pytest

from manymodal.backends.cuda.backend import CudaBackend
from manymodal.backends.cuda.kernels.common import INTERPRETED
from manymodal.loading import chat, hardware
from tests.support.running import load, loaded


@pytest.fixture
def on_gpu(device, coarse_tiles):
    """Loads a model there. Its engine is closed while the GPU, which may be emulated, still exists."""
    before = len(loaded)
    hardware.default_budgets.cache_clear()
    defaults = {"device": "cuda", "engine": "batched", "kernels": "cuda", "dtype": "float32", "max_num_seqs": 4}
    yield lambda folder, name="tiny", **settings: load(folder, name, **defaults | settings)
    while len(loaded) > before:
        loaded.pop().engine.close()


@pytest.fixture
def unchecked(monkeypatch):
    """The self-check has tests of its own, and takes the interpreter longer than most replies."""
    if INTERPRETED:
        monkeypatch.setattr(CudaBackend, "self_check", lambda *given, **named: None)


@pytest.fixture
def unmeasured(monkeypatch):
    """So has the trial of the largest step."""
    if INTERPRETED:
        monkeypatch.setattr(chat, "measure_peak", lambda *given: dict.fromkeys(given[-1], 64 << 20))
