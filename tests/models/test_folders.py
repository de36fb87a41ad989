"""Where a folder has several files for one purpose, or odd values, it loads as in transformers or not at all."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.core.request import Chat, Message, RawPrompt, Request
from manymodal.engines.vllm.engine import _check_index
from manymodal.families.base import FamilyOptions
from manymodal.families.registry import family_for
from tests.models.test_checkpoint_files import answer, changed, tensors_in
from tests.support import tokenizers
from tests.support.local_hub import local_hub
from tests.support.running import load
from tests.support.tools import WEATHER


def family_with(folder, target, files):
    """None removes a file, and a dictionary is merged into one."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    for name, given in files.items():
        (path := target / name).parent.mkdir(exist_ok=True)
        if given is None:
            path.unlink()
        else:
            path.write_text(given if isinstance(given, str) else json.dumps(Checkpoint(target).read_json(name) | given))
    return family_for(checkpoint := Checkpoint(target))(checkpoint, FamilyOptions())


def defaults_of(family):
    request = Request(RawPrompt("Hi"))
    return family.build_generate_kwargs(request, family.build_inputs(request))


def opening(family, *tools):
    prompt = family.build_inputs(Request(Chat((Message("user", ("Hi",)),), tools)))
    return family.tokenizer.decode(prompt.token_ids)[0].partition("<")[0]


@pytest.mark.parametrize("old_shards", ["kept", "deleted"])
def test_whole_weights_outrank_an_index(tiny_text, tmp_path, old_shards):
    whole = changed(tiny_text, tmp_path / "whole", {"model.norm.weight": -torch.ones(72)})
    both = shutil.copytree(whole, tmp_path / "both")
    for path in tiny_text.glob("model*" if old_shards == "kept" else "model*.json"):
        shutil.copy(path, both)
    assert (both / "model.safetensors.index.json").is_file()
    assert answer(both) == answer(whole) != answer(tiny_text)
    with pytest.raises(LoadError, match="stale"):
        _check_index(both)


def test_the_weights_that_the_config_names_outrank_all(tiny_text, tmp_path):
    folder = changed(tiny_text, tmp_path, {"model.norm.weight": -torch.ones(72)}, transformers_weights="b.safetensors")
    with pytest.raises(LoadError, match=r"b\.safetensors is missing"):
        load(folder)
    save_file(tensors_in(tiny_text), folder / "b.safetensors", {"format": "pt"})
    assert answer(folder) == answer(tiny_text)
    with pytest.raises(LoadError, match="transformers_weights"):
        load(changed(tiny_text, tmp_path / "other", transformers_weights="../b.safetensors"))


@pytest.mark.parametrize("default_in", ["chat_template.jinja", "tokenizer_config.json", "chat_template.json"])
def test_an_additional_template_serves_tools_and_never_stands_in_for_the_default(tiny_text, tmp_path, default_in):
    default = "plain" + tokenizers.CHATML
    files = {"chat_template.jinja": None, "additional_chat_templates/tool_use.jinja": "tools" + tokenizers.CHATML}
    files[default_in] = default if default_in.endswith("jinja") else {"chat_template": default}
    family = family_with(tiny_text, tmp_path, files)
    assert (opening(family), opening(family, WEATHER)) == ("plain", "tools")


def test_a_processors_template_counts_only_where_there_is_a_processor(tiny_text, tmp_path):
    files = {"chat_template.json": {"chat_template": "legacy" + tokenizers.CHATML}}
    assert opening(family_with(tiny_text, tmp_path, files)) == ""
    assert opening(family_with(tiny_text, tmp_path, files | {"preprocessor_config.json": {}})) == "legacy"


def test_several_templates_without_a_default_fail_the_load(tiny_text, tmp_path):
    files = {f"additional_chat_templates/{name}.jinja": tokenizers.CHATML for name in ("rag", "tool_use")}
    with pytest.raises(LoadError, match="rag, tool_use, but no default"):
        family_with(tiny_text, tmp_path, files | {"chat_template.jinja": None})


def test_oddly_typed_generation_settings_are_read_as_meant(tiny_text, tmp_path):
    stated = {"top_k": 20.0, "temperature": "0.5", "max_new_tokens": 3.0, "eos_token_id": [7.0, -1], "top_p": 1}
    sampling = defaults_of(family_with(tiny_text, tmp_path, {"generation_config.json": stated}))
    assert repr((sampling.top_k, sampling.temperature, sampling.max_tokens)) == "(20, 0.5, 3)"
    assert repr(sorted(sampling.stop_token_ids)) == "[2, 7]"
    assert answer(tmp_path)[1] == answer(tiny_text)[1]


@pytest.mark.parametrize(
    "stated",
    [{"top_k": 2.5}, {"top_p": 90}, {"temperature": float("nan")}, {"repetition_penalty": 0}, {"eos_token_id": "</s>"}],
    ids=str,
)
def test_a_setting_that_means_nothing_fails_the_load(tiny_text, tmp_path, stated):
    with pytest.raises(LoadError, match=rf"generation_config\.json sets {next(iter(stated))} to"):
        family_with(tiny_text, tmp_path, {"generation_config.json": stated})


def test_config_json_has_the_settings_only_where_there_is_no_generation_config(tiny_text, tmp_path):
    files = {"config.json": {"temperature": 0.3, "top_k": 50, "do_sample": False}}
    assert defaults_of(family_with(tiny_text, tmp_path, files)).temperature == 1
    sampling = defaults_of(family_with(tiny_text, tmp_path, files | {"generation_config.json": None}))
    assert (sampling.temperature, sampling.top_k) == (0.3, 0)


def test_a_download_brings_the_additional_templates_and_no_stale_shard(tiny_text, tmp_path, monkeypatch):
    with local_hub(tmp_path / "repository", tmp_path / "cache", monkeypatch) as hub:
        family_with(tiny_text, hub.folder, {"additional_chat_templates/tool_use.jinja": "tools" + tokenizers.CHATML})
        changed(tiny_text, hub.folder)
        assert opening(load("org/name").family, WEATHER) == "tools"
        assert [name for name in hub.downloaded if name.endswith(".safetensors")] == ["model.safetensors"]
        (hub.folder / "model.safetensors").unlink()
        assert answer("org/name") == answer(tiny_text)
