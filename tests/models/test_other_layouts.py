"""The later Qwens and DeepSeek-V3, in the other forms in which their checkpoints come."""

import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from manymodal.backends.cache import CacheSpec
from manymodal.core.checkpoint import Checkpoint
from manymodal.families.base import FamilyOptions
from manymodal.families.registry import family_for
from tests.models.test_conformance import asking, lone_scores
from tests.models.test_quantization import mean_error, scores_of_a_prompt
from tests.support.oracle import TOLERANCE
from tests.support.quantized import block_fp8, gptq, quantized_copy
from tests.support.running import load
from tests.support.tiers import slow_but_for


def copy_without_weights(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))


def answer(folder, fields=None):
    model = load(folder, dtype="float32", engine="batched")
    assert "layers from" not in model.engine.description
    return lone_scores(model, (fields or asking(model, "Hello")) | {"max_tokens": 4})


@pytest.mark.parametrize("in_original_format", slow_but_for([True], [True, False]))
@pytest.mark.parametrize("model_type", slow_but_for(["qwen3_vl_moe"], ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_5_moe"]))
def test_what_transformers_saves_gives_the_same_answer(miniature, tmp_path, model_type, in_original_format):
    published, saved = miniature(model_type), copy_without_weights(miniature(model_type), tmp_path / "saved")
    model = tf.AutoModelForImageTextToText.from_pretrained(published)
    model.save_pretrained(saved, save_original_format=in_original_format)
    assert answer(saved) == pytest.approx(answer(published), abs=TOLERANCE)


def test_qwen3_5_without_a_processor_is_served_for_text_and_its_predictor_is_unused(miniature, tmp_path):
    folder = shutil.copytree(miniature("qwen3_5"), tmp_path / "text", ignore=shutil.ignore_patterns("*processor*"))
    shard = min(folder.glob("*.safetensors"))
    save_file(load_file(shard) | {"mtp.layers.0.mlp.up_proj.weight": torch.ones(2, 2)}, shard)
    fields = asking(model := load(folder), "Hello")
    assert model.family.input_kinds == ("text",)
    assert answer(folder, fields) == answer(miniature("qwen3_5"), fields)


@pytest.mark.parametrize(
    ("model_type", "stored_format"),
    [
        ("deepseek_v3", block_fp8(16)),
        ("qwen3_next", block_fp8(128)),
        ("qwen3_vl_moe", block_fp8(16)),
        ("qwen3_5", gptq(4, -1)),
    ],
)
def test_stored_codes_survive_reordering_and_unstacking(miniature, tmp_path, model_type, stored_format):
    quantized, dense = quantized_copy(miniature(model_type), tmp_path, stored_format)
    exact = scores_of_a_prompt(load(dense, dtype="float32"))
    assert mean_error(load(quantized, dtype="float32", engine="batched"), exact) < 0.1


def architecture_of(folder):
    checkpoint = Checkpoint(folder)
    return family_for(checkpoint)(checkpoint, FamilyOptions()).own_architecture()


def test_deepseek_v3_caches_only_the_latent(miniature):
    assert architecture_of(miniature("deepseek_v3")).cache_specs() == [CacheSpec(1, 28 + 8, latent=True)] * 2


@pytest.mark.parametrize(
    ("model_type", "change", "lack"),
    [
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("qwen3_next", {"hidden_act": "gelu_pytorch_tanh"}, "hidden_act"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_vl", {"rope_scaling": {"rope_type": "default", "mrope_interleaved": False}}, "not interleaved"),
        ("qwen2_5_vl", {"rope_scaling": {"type": "mrope", "mrope_section": [2, 2]}}, "mrope_section"),
    ],
)
def test_a_config_that_asks_for_more_is_not_ignored(miniature, tmp_path, model_type, change, lack):
    folder = copy_without_weights(miniature(model_type), tmp_path / "changed")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(change)
    (folder / "config.json").write_text(json.dumps(config))
    assert lack in architecture_of(folder).missing_feature()
