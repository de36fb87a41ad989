"""A hub that changes, fails for a moment, or is gone."""

import shutil
import time
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest

from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.errors import LoadError
from manymodal.loading import hub_retries
from manymodal.loading.hub import Origin
from manymodal.loading.source import ModelSource
from tests.support.gguf_files import converted
from tests.support.http import serving_on_demand
from tests.support.local_hub import DROP, local_hub

MODEL = "org/name"


@pytest.fixture
def hub(tiny_text, tmp_path, monkeypatch):
    sleepless = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    for module in ("huggingface_hub.utils._http", "huggingface_hub.file_download", hub_retries.__name__):
        monkeypatch.setattr(f"{module}.time", sleepless)
    with local_hub(tmp_path / "repository", tmp_path / "cache", monkeypatch) as hub:
        shutil.copytree(tiny_text, hub.folder, dirs_exist_ok=True)
        yield hub


def source(model=MODEL, **settings):
    return ModelSource(ModelEntry(model=model), Settings(device="cpu", **settings))


def planned(model=MODEL, **settings):
    """The checkpoint that would be loaded."""
    origin = source(model, **settings)
    return origin.plan(origin.load_family()).loader.family.checkpoint


def change_readme(hub):
    (hub.folder / "README.md").write_text(f"Edition {len(hub.commits)}")


def change_weights(hub):
    weights = max(hub.folder.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))


def cut_off(hub, how):
    hub.trouble = lambda method, path: DROP if how == "offline" else how
    return {"offline": how == "offline"}


@pytest.mark.parametrize("how", ["offline", 503, DROP])
def test_a_change_to_the_readme_leaves_the_cached_model_usable(hub, how):
    first = planned().folder
    for look in (ModelSource.describe, ModelSource.load_family):
        change_readme(hub)
        look(source())
    assert planned(**cut_off(hub, how)).folder == first


def test_so_does_one_that_another_program_fetched(hub):
    from huggingface_hub import hf_hub_download

    first = planned().folder
    change_readme(hub)
    hf_hub_download(MODEL, "README.md")
    assert planned(offline=True).folder == first


def test_newer_weights_that_do_not_arrive_leave_the_older_ones_in_use(hub, caplog):
    first = planned().folder
    change_weights(hub)
    hub.trouble = lambda method, path: path.endswith(".safetensors") and 503
    with serving_on_demand(ModelEntry(model=MODEL)) as api:
        assert api.chat()["usage"]["completion_tokens"]
    assert f"cached copy is used, at {first.name}" in caplog.text
    assert planned(offline=True).folder == first
    hub.trouble = lambda method, path: None
    assert first != planned().folder == planned(offline=True).folder


def test_another_branchs_weights_never_stand_in(hub):
    planned(revision="other")
    change_weights(hub)
    source().load_family()
    with pytest.raises(LoadError, match="offline mode is on"):
        planned(offline=True)


def test_weights_come_from_the_commit_that_the_config_came_from(hub, tiny_text):
    family = source().load_family()
    change_weights(hub)
    source().plan(family)
    name = max(tiny_text.glob("*.safetensors")).name
    assert (family.checkpoint.folder / name).read_bytes() == (tiny_text / name).read_bytes()


@pytest.mark.parametrize("how", ["offline", 503])
def test_gguf_files_pulled_at_different_commits_all_stay_usable(hub, miniature, how):
    shutil.rmtree(hub.folder)
    names = {tag: f"x-{tag}.gguf" for tag in ("Q4_0", "Q8_0")}
    for tag, name in names.items():
        converted(miniature("llama")).write(hub.folder / name)
        planned(f"{MODEL}:{tag}")
    settings = cut_off(hub, how)
    assert [list(planned(f"{MODEL}:{tag}", **settings).gguf.files) for tag in names] == [[n] for n in names.values()]


@pytest.mark.parametrize("trouble", [503, 429, DROP])
def test_a_first_download_outlasts_one_failure_of_each_request(hub, trouble):
    for file in hub.folder.iterdir():
        if file.name != "config.json":
            file.unlink()
    (hub.folder / "model.safetensors").write_text("weights")
    seen = set()

    def first_time(*request):
        if request not in seen:
            seen.add(request)
            return trouble

    hub.trouble = first_time
    Origin(MODEL).fetch_weights(Origin(MODEL).locate())
    assert hub.downloaded == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(("status", "tries"), [(503, 4), (404, 1)])
def test_retries_end(hub, status, tries):
    asked = []
    hub.trouble = lambda *request: request[0] == "GET" and "/resolve/" in request[1] and (asked.append(1) or status)
    with pytest.raises(LoadError, match=str(status)):
        Origin(MODEL).download_files(["config.json"])
    assert len(asked) == tries


def test_named_chat_templates_are_downloaded_and_other_subfolders_are_not(hub):
    for name in ("additional_chat_templates/tool_use.jinja", "onnx/config.json"):
        (hub.folder / name).parent.mkdir()
        (hub.folder / name).write_text("{{ tools }}")
    Origin(MODEL).fetch_weights(checkpoint := Origin(MODEL).locate())
    assert [name for name in hub.downloaded if "/" in name] == ["additional_chat_templates/tool_use.jinja"]
    shutil.rmtree(checkpoint.folder / "additional_chat_templates")  # as in a cache that an earlier release filled
    assert planned(offline=True).folder == checkpoint.folder


def test_modelscopes_cache_stands_in_during_an_outage(tiny_text, monkeypatch):
    import modelscope

    def download(model, *, local_files_only, **options):
        if not local_files_only:
            raise ConnectionError("No route")
        return str(tiny_text)

    mock = create_autospec(modelscope.snapshot_download, side_effect=download)
    monkeypatch.setattr(modelscope, "snapshot_download", mock)
    assert planned(hub="modelscope").folder == tiny_text
