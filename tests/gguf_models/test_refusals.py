"""What would give wrong answers is refused by name."""

import json
import shutil

import gguf
import numpy as np
import pytest

from manymodal.cli.pull import pull_models
from manymodal.config.settings import Settings
from manymodal.core.errors import LoadError
from tests.support import multimodal
from tests.support.running import load

_ONES = np.ones(6, np.float32)


@pytest.mark.parametrize(
    ("stated", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported"),
        ({"general.architecture": "clip"}, {}, "is a projector"),
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "pre-tokenizer 'novel' is not supported"),
        ({"tokenizer.ggml.pre": None}, {}, "names no pre-tokenizer"),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer is of the kind 't5'"),
        ({"tokenizer.ggml.merges": None}, {}, "does not state tokenizer.ggml.merges"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, {}, "normalizer.lowercase"),
        ({"llama.block_count": None}, {}, "does not state llama.block_count"),
        ({"llama.block_count": 1}, {}, "model.layers.1.* has no place"),
        ({"llama.pooling_type": 3}, {}, "sets llama.pooling_type to 3"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.attention.head_count_kv": [2, 3]}, {}, "head_count_kv differs from layer to layer"),
        ({"llama.rope.dimension_count": 6}, {}, "rope.dimension_count to 6"),
        ({"llama.rope.scaling.type": "novel"}, {}, "rope.scaling.type to novel"),
        ({}, {"rope_freqs.weight": np.float32([1, 3, 2, 5, 1, 4])}, "rope_freqs.weight scales RoPE"),
        ({}, {"rope_factors_long.weight": _ONES}, "lacks the tensor rope_factors_short"),
        ({}, {"blk.0.attn_sinks.weight": _ONES}, "blk.0.attn_sinks.weight, which is not supported"),
        ({}, {"blk.1.attn_v.weight": None}, "lack the tensor model.layers.1.self_attn.v_proj"),
        ({}, {"output.weight": (np.zeros((2, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)}, "type IQ2_XXS"),
    ],
)
def test_what_a_file_asks_for_and_cannot_have(llama, tmp_path, stated, tensors, cause):
    with pytest.raises(LoadError, match=cause):
        load(llama.changed(stated, tensors).write(tmp_path / "x.gguf"))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: b"", "not a GGUF file"),
        (lambda content: b"<html>" + content, "not a GGUF file"),
        (lambda content: content[:10], "cut short"),
        (lambda content: content[:3000], "cut short"),
        (lambda content: content[:-100], r"cut short: it has \d+ bytes of \d+"),
        (lambda content: content[:4] + b"\1\0\0\0" + content[8:], "version 1"),
        (lambda content: content[:4] + b"\0\0\0\3" + content[8:], "big-endian"),
        (
            lambda content: content.replace(
                b"norm.weight\1\0\0\0H" + bytes(8), b"norm.weight\1\0\0\0H" + bytes(7) + b"\x1f"
            ),
            "type number 31",
        ),
    ],
)
def test_a_damaged_file(llama, tmp_path, spoil, cause):
    path = llama.write(tmp_path / "x.gguf")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(LoadError, match=cause):
        load(path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"engine": "reference"}, "reference engine is not given GGUF files"),
        ({"engine": "vllm"}, "vllm engine is not given GGUF files"),
        ({"tensor_parallel_size": 2}, "--tensor-parallel-size needs the vllm engine, which is not given GGUF"),
        ({"quantization": "int4"}, "quantized already"),
        ({"revision": "v2"}, "no revisions"),
    ],
)
def test_settings_that_do_not_go_with_it(wide, tmp_path, settings, cause):
    with pytest.raises(LoadError, match=cause):
        load(wide.quantized("Q8_0")[0].write(tmp_path / "x.gguf"), **settings)


def test_a_file_of_floats_may_be_quantized_as_it_loads(wide, tmp_path):
    model = load(wide.write(tmp_path / "x.gguf"), quantization="int8")
    assert "int8" in model.engine.runner.model.backend.name


@pytest.mark.parametrize(
    ("quantization", "settings", "cause"),
    [
        ({"quant_method": "exl2"}, {}, "does not support exl2 weights"),
        ({"quant_method": "aqlm"}, {}, "does not support aqlm weights.*pip install"),
        ({"quant_method": "awq", "version": "gemv"}, {"engine": "batched"}, "AWQ weights in the gemv layout"),
        ({"quant_method": "gptq", "bits": 4}, {"engine": "reference"}, "cannot load gptq weights"),
        ({"quant_method": "gptq", "bits": 4}, {"quantization": "int8"}, "quantized already"),
        ({"quant_method": "gptq", "bits": 4}, {"quantization": "awq"}, "needs the vllm engine"),
    ],
)
def test_other_formats_are_refused_before_their_weights_come(tiny_text, hub, quantization, settings, cause):
    shutil.copytree(tiny_text, hub.folder, dirs_exist_ok=True)
    assert_refused_early(hub, quantization, cause, **settings)


def test_so_is_a_known_format_in_a_family_that_is_not_batched(hub):
    multimodal.make("paligemma", hub.folder)
    assert_refused_early(hub, {"quant_method": "awq", "bits": 4}, "paligemma architecture with awq weights")


def assert_refused_early(hub, quantization, cause, /, **settings):
    config = json.loads((path := hub.folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": quantization}))
    with pytest.raises(LoadError, match=cause):
        load("org/name", **settings)
    assert "config.json" in hub.downloaded and not [name for name in hub.downloaded if name.endswith(".safetensors")]


def test_pull_refuses_a_format_that_nothing_knows_and_fetches_one_that_needs_a_package(tiny_text, hub, capsys):
    shutil.copytree(tiny_text, hub.folder, dirs_exist_ok=True)
    config = json.loads((path := hub.folder / "config.json").read_text())
    for method, is_pulled in [("exl2", False), ("aqlm", True)]:
        path.write_text(json.dumps(config | {"quantization_config": {"quant_method": method}}))
        assert pull_models(Settings(models=["org/name"])) == is_pulled
        assert any(name.endswith(".safetensors") for name in hub.downloaded) == is_pulled
    assert "supports exl2 weights" in capsys.readouterr().err
