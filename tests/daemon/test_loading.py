"""A checkpoint that cannot be served gives one clear message, and no weight is left random."""

import json
import shutil

import httpx
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

from manymodal.core.errors import LoadError
from manymodal.loading import hub
from tests.support import miniatures
from tests.support.running import load

TENSOR = "model.layers.1.mlp.up_proj.weight"
both_engines = pytest.mark.parametrize("engine", ["batched", "reference"])


@pytest.fixture
def folder(tiny_text, tmp_path):
    return shutil.copytree(tiny_text, tmp_path / "copy")


def shard_of(folder):
    return folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][TENSOR]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@both_engines
def test_a_missing_tensor(folder, engine):
    tensors = {name: tensor.clone() for name, tensor in load_file(shard_of(folder)).items() if name != TENSOR}
    save_file(tensors, shard_of(folder))
    with pytest.raises(LoadError, match=TENSOR):
        load(folder, engine=engine)


def test_a_misshapen_tensor(folder):
    edit_config(folder, intermediate_size=96)
    with pytest.raises(
        LoadError, match=r"gate_proj.weight .* has shape \[100, 72\], but config.json calls for \[96, 72\]"
    ):
        load(folder)


def test_a_truncated_shard(folder):
    shard = shard_of(folder)
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(LoadError, match=f"{shard.name} is missing, cut short"):
        load(folder)


@pytest.mark.parametrize(("name", "reason"), [("config.json", "no config.json"), ("tokenizer.json", "tokenizer")])
def test_a_missing_file(folder, name, reason):
    (folder / name).unlink()
    with pytest.raises(LoadError, match=reason):
        load(folder)


@pytest.mark.parametrize(
    ("kind", "reason"), [(GatedRepoError, "gated.*HF_TOKEN"), (RepositoryNotFoundError, "spelling")]
)
def test_a_gated_or_misspelt_hub_id(monkeypatch, kind, reason):
    def refuse(model, **patterns):
        raise kind("no", response=httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1/")))

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    with pytest.raises(LoadError, match=f"^Cannot load org/name. .*{reason}"):
        load("org/name")


def test_an_option_that_the_family_lacks(tiny_text):
    with pytest.raises(LoadError, match="Model option max_pixels"):
        load(tiny_text, model_options={"max_pixels": 5000})


def test_a_missing_folder(tmp_path):
    with pytest.raises(LoadError, match="no such folder"):
        load(tmp_path / "absent")


def test_a_checkpoints_own_code_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    load(folder, engine="reference")
    edit_config(folder, model_type="novel")
    with pytest.raises(LoadError, match="never run"):
        load(folder)
    assert not (folder / "ran").exists()


def test_a_chat_template_that_does_not_parse(folder):
    (folder / "chat_template.jinja").write_text("{% if %}")
    with pytest.raises(LoadError, match="syntax error on line 1"):
        load(folder)


def test_a_model_made_for_another_job(folder):
    edit_config(folder, architectures=["LlamaForSequenceClassification"])
    with pytest.raises(LoadError, match="not a causal language model"):
        load(folder)


def test_insisting_on_batched_names_what_it_lacks(tmp_path):
    with pytest.raises(LoadError, match=r"attention interface.*--engine auto or reference"):
        load(miniatures.adopted(tmp_path, "bloom", {}), engine="batched")


def test_the_context_is_bounded_by_the_model_and_by_the_cache(tiny_text):
    assert load(tiny_text, max_model_len=100).family.context_length == 100
    assert load(tiny_text, kv_cache_memory_bytes="60KiB").family.context_length == 160
    with pytest.raises(LoadError, match="512 positions"):
        load(tiny_text, max_model_len=513)
    with pytest.raises(LoadError, match="holds 160 tokens"):
        load(tiny_text, max_model_len=200, kv_cache_memory_bytes="60KiB")


@pytest.mark.parametrize("setting", ["device", "kernels"])
def test_hardware_that_is_not_there(tiny_text, setting):
    with pytest.raises(LoadError, match=f"--{setting} abacus cannot be used"):
        load(tiny_text, **{setting: "abacus"})


def test_only_the_files_needed_are_downloaded(tiny_text, tmp_path, monkeypatch):
    needed = {path.name for path in tiny_text.iterdir()}
    extras = {"pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "trainer_state.json", "modeling.py"}

    def download(model, revision, token, local_files_only, tqdm_class, **patterns):
        for name in filter_repo_objects(needed | extras, **patterns):
            assert name in needed
            shutil.copy(tiny_text / name, tmp_path)
        return tmp_path

    monkeypatch.setattr(hub, "snapshot_download", download)
    load("org/name")
    assert {path.name for path in tmp_path.iterdir()} == needed
