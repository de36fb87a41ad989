import gc
import signal
from functools import cache

import pytest
from hypothesis import settings

from manymodal.core.checkpoint import Checkpoint
from manymodal.families.base import FamilyOptions
from manymodal.families.registry import family_for
from manymodal.loading.source import LoadedModel
from tests.support import miniatures
from tests.support.http import serving
from tests.support.running import load, loaded
from tests.support.scripted import ScriptedEngine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Under nohup, the servers that tests start would inherit an ignored SIGHUP. They do not inherit a handler.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest files go first, so that one worker is not left with them at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_real_weights.py", "test_cluster.py"))
    for item in items:
        # The agents' long replies come slowly from the reference engine, which the protocol's tests have tried already.
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if item.path.parent.name == "agents" and parameters.get("api") == "reference":
            item.add_marker("slow")


@pytest.fixture(scope="module", autouse=True)
def keep_collections_short():
    """Every load and unload collects garbage, which takes a second if it must look through all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def close_the_tests_models():
    """An engine's thread keeps its weights alive until it is closed."""
    before = len(loaded)
    yield
    while len(loaded) > before:
        loaded.pop().engine.close()


@pytest.fixture(scope="session")
def tiny_text(tmp_path_factory):
    return miniatures.text_model(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    return miniatures.smolvlm(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """Gives the folder of a model type's miniature, made once."""
    return cache(lambda model_type: miniatures.of_type(model_type, tmp_path_factory.mktemp(model_type)))


@pytest.fixture(scope="session", params=["batched", "reference"])
def api(request, tiny_text, tiny_vision):
    """A text and a vision miniature behind a real server, on each engine in turn."""
    engine = request.param
    with serving(load(tiny_text, "org/tiny", engine=engine), load(tiny_vision, "vision", engine=engine)) as api:
        yield api


@pytest.fixture
def scripted_model(tiny_text):
    """Makes a model whose engine plays a script. The script starts as a short reply."""

    def make(folder=tiny_text, model_options=None, **engine_options):
        checkpoint = Checkpoint(folder)
        family = family_for(checkpoint)(checkpoint, FamilyOptions(model_options=model_options or {}))
        engine = ScriptedEngine(family.context_length, **engine_options)
        engine.script = [*family.tokenizer.encode("Hello there"), miniatures.END_IDS[0]]
        return LoadedModel("scripted", family, engine)

    return make


@pytest.fixture
def scripted(scripted_model):
    with serving(scripted_model()) as api:
        yield api
