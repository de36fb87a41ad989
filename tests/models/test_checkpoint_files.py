"""What a load makes of the tensors that it finds: those left over, and those in .bin files."""

import json
import logging
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from manymodal.core.errors import LoadError
from manymodal.core.request import RawPrompt
from manymodal.weights.formats.safetensors import SafetensorsFile
from tests.support import miniatures
from tests.support.adopted import ADOPTED
from tests.support.running import alone, greedy, load, tokens_and_scores

each_path = pytest.mark.parametrize("path", [{}, {"model_impl": "transformers"}, {"engine": "reference"}], ids=str)


def tensors_in(folder):
    return {name: x for shard in folder.glob("*.safetensors") for name, x in load_file(shard).items()}


def changed(folder, target, tensors=None, **config):
    """A copy in one file, with more tensors, and other values in its config."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    save_file(tensors_in(folder) | (tensors or {}), target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return target


def pickled(folder, target, shards=1, **options):
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    tensors = tensors_in(folder)
    files = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-{n}-of-{shards}.bin" for n in range(shards)]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        torch.save({name: x for name, x in tensors.items() if weight_map[name] == file}, target / file, **options)
    if shards > 1:
        (target / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return target


def answer(folder, **settings):
    model = load(folder, **settings)
    return model.engine.name, tokens_and_scores(alone(model, greedy(model, RawPrompt("Once upon a time"), 4)))


@each_path
def test_a_config_with_fewer_layers_than_the_weights_is_refused(tiny_text, tmp_path, path):
    with pytest.raises(LoadError, match=r"hold model\.layers\.1\.input_layernorm\.weight, .* and 6 more"):
        load(changed(tiny_text, tmp_path, num_hidden_layers=1), **path)


@each_path
@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.bias", "model.norm.bias", "lm_head.bias"])
def test_any_unread_tensor_in_the_decoder_is_refused_by_name(miniature, tmp_path, path, name):
    with pytest.raises(LoadError, match=f"hold {name}, which"):
        load(changed(miniature("mistral"), tmp_path, {name: torch.ones(72)}), **path)


@pytest.mark.parametrize("path", [{}, {"engine": "reference"}], ids=str)
def test_so_is_one_in_an_encoder(tiny_vision, tmp_path, path):
    config = json.loads((tiny_vision / "config.json").read_text())["vision_config"] | {"num_hidden_layers": 1}
    with pytest.raises(LoadError, match=r"vision_model\.encoder\.layers\.1\."):
        load(changed(tiny_vision, tmp_path, vision_config=config), **path)


@pytest.mark.parametrize("path", [{}, {"engine": "reference"}], ids=str)
def test_and_one_whose_name_lacks_the_models_prefix(tmp_path, path):
    miniatures.adopted(folder := tmp_path / "whole", *ADOPTED["transposed weights"])
    tensors = {name.removeprefix("transformer."): x for name, x in tensors_in(folder).items()}
    changed(folder, tmp_path, n_layer=1)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(LoadError, match=r"hold h\.1\."):
        load(tmp_path, **path)


def test_deepseek_v3_is_not_taken_for_v2_nor_its_last_layer_for_a_predictor(tmp_path):
    miniatures.adopted(folder := tmp_path / "v3", *ADOPTED["latent attention"])
    with pytest.raises(LoadError, match=r"hold model\.layers\.1\.mlp\.gate\.e_score_correction_bias"):
        load(changed(folder, tmp_path / "v2", model_type="deepseek_v2"))
    with pytest.raises(LoadError, match=r"hold model\.layers\.1\."):
        load(changed(folder, tmp_path / "short", num_hidden_layers=1, num_nextn_predict_layers=1))


@each_path
def test_harmless_extras_are_logged_and_change_nothing(miniature, tmp_path, caplog, path):
    folder, caplog_level = miniature("qwen3"), caplog.at_level(logging.INFO, "manymodal")
    stored = tensors_in(folder)
    extras = {name.replace("layers.1.", "layers.2."): x for name, x in stored.items() if "layers.1." in name}
    extras["lm_head.weight"] = stored["model.embed_tokens.weight"]
    for name in ("model.layers.2.eh_proj", "model.mtp_layers.0.input_proj", "mtp.fc", "v_head.summary", "score"):
        extras[f"{name}.weight"] = torch.ones(3, 3)
    extras["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(10)
    # In float64, since transformers leaves float32 in the file, where a matrix's address affects the rounding.
    with_extras, without = (
        changed(folder, tmp_path / str(len(tensors)), {name: x.double() for name, x in tensors.items()})
        for tensors in (stored | extras, stored)
    )
    with caplog_level:
        assert answer(with_extras, **path) == answer(without, **path)
    assert "does not use model.layers." in caplog.text


@pytest.mark.parametrize("path", [{}, {"model_impl": "transformers"}], ids=str)
def test_a_stored_head_that_differs_outranks_a_config_that_ties_it(miniature, tmp_path, path):
    folder = changed(miniature("qwen3"), tmp_path, {"lm_head.weight": torch.randn(437, 72)})
    assert answer(folder, **path)[1][0] == answer(folder, engine="reference")[1][0] != answer(miniature("qwen3"))[1][0]


def test_experts_that_are_missing_or_too_many_are_refused(tmp_path):
    miniatures.adopted(folder := tmp_path / "whole", *ADOPTED["experts"])
    for count in (4, 6):
        with pytest.raises(LoadError, match=f"calls for (\\[)?{count}"):
            load(changed(folder, tmp_path / str(count), num_local_experts=count))


@pytest.mark.parametrize("options", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}], ids=str)
@pytest.mark.parametrize("path", [{}, {"model_impl": "transformers"}], ids=str)
def test_bin_weights_run_batched(miniature, tmp_path, path, options):
    engine, ours = answer(pickled(miniature("qwen3_moe"), tmp_path, **options), **path)
    assert (engine, ours) == ("batched", answer(miniature("qwen3_moe"), **path)[1])


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("model_type", ["mistral3", "qwen3_vl"])
def test_a_vision_model_that_was_saved_without_its_processor_names_the_files(tiny_text, tmp_path, model_type):
    with pytest.raises(LoadError, match=r"has no preprocessor_config\.json"):
        load(changed(tiny_text, tmp_path, model_type=model_type))


def test_a_shard_that_is_larger_than_memory_can_be_read(tmp_path):
    size, values = 1 << 40, torch.arange(4.0)
    header = {
        "small": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]},
        "vast": {"dtype": "U8", "shape": [size], "data_offsets": [16, 16 + size]},
    }
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.write((256).to_bytes(8, "little") + json.dumps(header).encode().ljust(256) + values.numpy().tobytes())
        file.truncate(file.tell() + size)  # sparse
    try:
        assert SafetensorsFile(path).read("small").equal(values)
    finally:
        path.unlink()


def test_a_bin_file_that_holds_code_or_is_cut_short_is_refused(tiny_text, tmp_path):
    file = pickled(tiny_text, tmp_path) / "pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:-999])
    with pytest.raises(LoadError, match=r"pytorch_model\.bin is missing, cut short or damaged"):
        load(tmp_path)
    file.write_bytes(pickle.dumps(Payload(tmp_path / "ran"), protocol=2))
    with pytest.raises(LoadError, match="never run"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()
