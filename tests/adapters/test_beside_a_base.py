"""Adapters that requests choose answer as PEFT's models do, whatever the base is made of."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

from manymodal.weights.roles import layer_of
from tests.models.test_checkpoint_files import changed, tensors_in
from tests.support import adapters, miniatures
from tests.support.adapters import distance, logprobs_of, rewritten, served_logprobs, serving_base, trained
from tests.support.adopted import ADOPTED
from tests.support.gguf_files import converted
from tests.support.oracle import TOLERANCE
from tests.support.quantized import awq, gptq, quantized_copy
from tests.support.tiers import slow_but_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

VARIANTS = {
    "seven": {},
    "pickled": {"r": 9, "lora_alpha": 2.5, "target_modules": ["q_proj", "v_proj"], "safetensors": False},
    "rslora": {"use_rslora": True, "rank_pattern": {"k_proj": 3}, "alpha_pattern": {r"^model.layers.1.mlp.up_proj": 1}},
    "regex": {"target_modules": r".*\.0\.(self_attn\.[ko]|mlp\.gate)_proj"},
    "one layer": {"layers_to_transform": [1], "layers_pattern": "layers", "exclude_modules": ["down_proj"]},
    "head": {"target_modules": ["lm_head", "up_proj"], "init_lora_weights": "gaussian"},
}


def assert_all_match(api, expected):
    with ThreadPoolExecutor(len(expected)) as pool:
        served = dict(zip(expected, pool.map(lambda name: served_logprobs(api, name), expected), strict=True))
    assert {name: error for name in served if (error := distance(served[name], expected[name])) > TOLERANCE} == {}
    assert all(distance(served[name], served["base"]) > 20 * TOLERANCE for name in served.keys() - {"base"})


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("qwen3", {"hf_overrides": {"use_cache": True}}),
        pytest.param("llama3", {"kernels": "plain"}, marks=pytest.mark.slow),
        pytest.param("qwen3", {"model_impl": "transformers"}, marks=pytest.mark.slow),
    ],
)
def test_several_adapters_and_their_base_match_peft_side_by_side(miniature, tmp_path, kind, keys):
    base = miniature(kind)
    expected = {"base": logprobs_of(tf.AutoModelForCausalLM.from_pretrained(base))}
    for seed, (name, config) in enumerate(VARIANTS.items()):
        expected[name] = logprobs_of(trained(base, tmp_path / name, seed=seed, **config))
    with serving_base(base, {name: tmp_path / name for name in VARIANTS}, **keys) as api:
        assert_all_match(api, expected)


_WITH_MATRICES_OF_THEIR_OWN = ("deepseek_v2", "deepseek_vl_v2", "qwen", "chatglm", "qwen2_moe", "qwen3_next", "qwen3_5")
_ON_TRANSFORMERS_LAYERS = {
    "transposed weights": ["c_attn", "c_proj", "c_fc", "lm_head"],
    "LongRoPE, recomputed": "all-linear",
    "latent attention": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"],
    "shared caches": ["lm_head", "q_proj", "per_layer_projection"],
}


@pytest.mark.parametrize("name", slow_but_for({"transposed weights"}, _ON_TRANSFORMERS_LAYERS))
def test_transformers_layers_take_them(tmp_path, name):
    base = miniatures.adopted(tmp_path / "base", *ADOPTED[name])
    model = trained(base, tmp_path / "lora", target_modules=_ON_TRANSFORMERS_LAYERS[name])
    expected = {"lora": logprobs_of(model), "base": logprobs_of(tf.AutoModelForCausalLM.from_pretrained(base))}
    with serving_base(base, {"lora": tmp_path / "lora"}, model_impl="transformers") as api:
        assert_all_match(api, expected)
    if name == "transposed weights":
        with serving_base(tmp_path / "lora") as api:
            assert distance(served_logprobs(api, "base"), expected["lora"]) < TOLERANCE


@pytest.mark.parametrize("family", slow_but_for({"deepseek_v2"}, _WITH_MATRICES_OF_THEIR_OWN))
def test_each_familys_fused_and_reordered_matrices_take_them(miniature, tmp_path, family):
    """Against a checkpoint with the sums in it, since transformers lacks some of these models."""
    torch.manual_seed(0)
    base, factors, merged = miniature(family), {}, {}
    for name, weight in tensors_in(base).items():
        if (
            weight.ndim == 2
            and layer_of(name) is not None
            and not re.search("experts|shared_expert\\.|kv_b_proj", name)
        ):
            down, up = torch.randn(3, weight.shape[1]) * 0.1, torch.randn(len(weight), 3) * 0.1
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            merged[name] = weight.float() + 2 * up @ down
    (folder := tmp_path / "lora").mkdir()
    save_file(factors, folder / adapters.WEIGHTS)
    (folder / adapters.CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 3, "lora_alpha": 6}))
    with serving_base(changed(base, tmp_path / "merged", merged)) as api:
        expected = served_logprobs(api, "base")
    with serving_base(base, {"lora": folder}) as api:
        assert distance(served_logprobs(api, "lora"), expected) < TOLERANCE
        assert distance(served_logprobs(api, "base"), expected) > 20 * TOLERANCE


def test_either_layout_of_a_vision_model_is_found_and_an_untrained_tower_is_no_obstacle(miniature, tmp_path):
    base, new = miniature("qwen2_vl"), tmp_path / "new"
    model = trained(base, tmp_path / "tower", tf.AutoModelForImageTextToText, target_modules=["q_proj", "qkv"])

    def untrained_tower(tensors):
        return {name: x * ("visual" not in name or "lora_A" in name) for name, x in tensors.items()}

    rewritten(tmp_path / "tower", new, untrained_tower)
    old = rewritten(new, tmp_path / "old", lambda x: {n.replace(".language_model.", "."): x[n] for n in x})
    with serving_base(base, {"new": new, "old": old, "tower": tmp_path / "tower"}) as api:
        assert max(distance(served_logprobs(api, name), logprobs_of(model)) for name in ("new", "old")) < TOLERANCE
        assert "vision or audio tower" in api.post(model="tower").json()["error"]["message"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
    folder = tmp_path_factory.mktemp("wide")
    trained(base := miniatures.adopted(folder / "base", "llama", sizes), folder / "lora", lora_alpha=12)
    return base, folder / "lora"


def with_peft(base, adapter):
    return logprobs_of(peft.PeftModel.from_pretrained(tf.AutoModelForCausalLM.from_pretrained(base), adapter))


@pytest.mark.parametrize("stored_format", [awq(64), pytest.param(gptq(4, 64, desc_act=True), marks=pytest.mark.slow)])
def test_a_quantized_checkpoint_takes_them_beside_it_or_merged(wide, tmp_path, stored_format):
    quantized, dense = quantized_copy(wide[0], tmp_path, stored_format)
    with serving_base(quantized, {"lora": wide[1]}, kernels="plain") as api:
        assert distance(served_logprobs(api, "lora"), with_peft(dense, wide[1])) < TOLERANCE
    with serving_base(rewritten(wide[1], tmp_path / "own", base_model_name_or_path=str(quantized))) as api:
        assert distance(served_logprobs(api, "base"), with_peft(dense, wide[1])) < TOLERANCE


def test_a_gguf_file_takes_them_though_its_q_and_k_are_permuted(wide, tmp_path):
    with serving_base(converted(wide[0]).write(tmp_path / "base.gguf"), {"lora": wide[1]}) as api:
        assert distance(served_logprobs(api, "lora"), with_peft(*wide)) < TOLERANCE


@pytest.mark.parametrize("quantization", slow_but_for({"int8"}, ["int8", "int4", "bnb-8bit", "bnb-4bit"]))
def test_a_base_that_is_quantized_at_load_takes_them(wide, quantization):
    expected = with_peft(*wide)
    with serving_base(wide[0], {"lora": wide[1]}, quantization=quantization) as api:
        adapted, base = ((served_logprobs(api, name) - expected).abs().mean() for name in ("lora", "base"))
    assert adapted < base / (10 if "8" in quantization else 2)


def test_what_is_absorbed_into_latent_attention_is_refused_by_name(miniature, tmp_path):
    name = "model.layers.0.self_attn.kv_b_proj"
    outputs, inputs = tensors_in(base := miniature("deepseek_v2"))[f"{name}.weight"].shape
    factors = {f"{name}.lora_A.weight": torch.ones(8, inputs), f"{name}.lora_B.weight": torch.ones(outputs, 8)}
    save_file(factors, tmp_path / adapters.WEIGHTS)
    (tmp_path / adapters.CONFIG).write_text('{"peft_type": "LORA"}')
    with serving_base(base, {"lora": tmp_path}) as api:
        assert (reply := api.post(model="lora")).is_error and "kv_b_proj, which is absorbed" in reply.text
        api.complete(model="base")
