"""Decoders and ModernBERT as embedding models, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from manymodal import LoadError, Model
from tests.support import quantized, tokenizers
from tests.support.encoders import framing_tokenizer, saved_model
from tests.support.running import load

TEXTS = ["Hello", "A river ran to the sea. " * 5, "  Grüße aus 東京 😀 ", " ", "Why is the sky blue?"]
GTE_CODE = {"AutoModel": "modeling_qwen.Qwen2Model"}


def saved_embedder(folder, model_type, pooling="lasttoken", prompt=None, **config):
    """Gives it as sentence-transformers runs it."""
    transformer = modules.Transformer(str(saved_model(folder / "bare", model_type, **config)))
    prompts = {"prompts": {"query": prompt}, "default_prompt_name": "query"} if prompt else {}
    model = SentenceTransformer(modules=[transformer, modules.Pooling(64, pooling), modules.Normalize()], **prompts)
    model.save(str(folder), create_model_card=False)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def check(folder, expected, engine="batched", **settings):
    served = load(folder, **settings)
    assert served.engine.name == engine
    np.testing.assert_allclose(Model(served).embed(TEXTS), expected, atol=1e-5, rtol=0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model_type", "pooling", "config"),
    [
        ("qwen3", "lasttoken", {}),
        ("gemma3_text", "mean", {"use_bidirectional_attention": True}),
        ("modernbert", "cls", {}),
        slow("bert", "cls", {}),
        slow("bert", "cls", {"num_hidden_layers": 1}),
        slow("modernbert", "mean", {"norm_bias": True, "mlp_bias": True, "attention_bias": True}),
        slow("mistral", "weightedmean", {}),
        slow("mistral", "mean", {"is_causal": False}),
        slow("qwen2", "lasttoken", {"is_causal": False}),
        slow("qwen3_moe", "lasttoken", {}),
    ],
)
def test_it_runs_on_our_kernels_and_matches(tmp_path, model_type, pooling, config):
    check(tmp_path, saved_embedder(tmp_path, model_type, pooling, **config).encode(TEXTS))


def test_a_language_models_prefix_and_head_make_no_difference(tmp_path):
    saved_embedder(tmp_path, "llama")
    saved_model(tmp_path, "llama", "AutoModelForCausalLM")
    check(tmp_path, SentenceTransformer(str(tmp_path)).encode(TEXTS))


def test_a_model_that_was_saved_with_a_chat_template_puts_its_texts_through_it(tmp_path):
    theirs = saved_embedder(tmp_path, "qwen3", prompt="Find it.", tokenizer=framing_tokenizer(tokenizers.CHATML))
    check(tmp_path, theirs.encode(TEXTS))
    ours, long = Model(load(tmp_path)), ["one, two, three. " * 60]
    np.testing.assert_allclose(ours.embed(long, truncate_prompt_tokens=-1), theirs.encode(long), atol=1e-5, rtol=0)


def test_code_that_transformers_has_too_is_no_obstacle_unless_it_may_differ(tmp_path):
    expected = saved_embedder(tmp_path, "qwen2").encode(TEXTS)
    edit_json(tmp_path / "config.json", auto_map=GTE_CODE)
    (code := tmp_path / "modeling_qwen.py").write_text("raise SystemExit")
    check(tmp_path, expected)
    code.write_text("raise SystemExit\ndef forward(self, is_causal: bool = False): ...")
    with pytest.raises(LoadError, match="both directions"):
        load(tmp_path)
    edit_json(tmp_path / "config.json", is_causal=False)
    check(tmp_path, both_ways := SentenceTransformer(str(tmp_path)).encode(TEXTS))
    assert not np.allclose(both_ways, expected, atol=1e-2)


def test_the_token_that_gte_qwens_own_tokenizer_adds_is_added(tmp_path):
    (tokenizer := tokenizers.byte_level(None)).pad_token = "<|endoftext|>"
    theirs = saved_embedder(tmp_path, "qwen2", tokenizer=tokenizer)
    own = {"AutoTokenizer": ["tokenization_qwen.Qwen2Tokenizer", "tokenization_qwen.Qwen2TokenizerFast"]}
    edit_json(tmp_path / "tokenizer_config.json", auto_map=own, add_eos_token=True, tokenizer_class="Qwen2Tokenizer")
    edit_json(tmp_path / "config.json", auto_map=GTE_CODE)
    with pytest.raises(LoadError, match="both directions"):
        load(tmp_path)
    edit_json(tmp_path / "config.json", is_causal=True)
    check(tmp_path, theirs.encode([text + "<|im_end|>" for text in TEXTS]))


@pytest.mark.parametrize("model_type", ["qwen3", slow("modernbert"), slow("bert")])
def test_a_checkpoint_that_is_stored_quantized_means_what_its_codes_say(tmp_path, model_type):
    saved_embedder(source := tmp_path / "source", model_type, "cls" if model_type == "bert" else "mean")
    shutil.rmtree(source / "bare")
    stored, dense = quantized.quantized_copy(source, tmp_path, quantized.block_fp8(32))
    check(stored, SentenceTransformer(str(dense)).encode(TEXTS))
    edit_json(stored / "config.json", quantization_config={"quant_method": "unheard-of"})
    with pytest.raises(LoadError, match="unheard-of"):
        load(stored)


@pytest.mark.parametrize("model_type", ["modernbert", slow("qwen3"), slow("bert")])
def test_quantizing_changes_vectors_a_little(tmp_path, monkeypatch, model_type):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    exact = saved_embedder(tmp_path, model_type, "mean").encode(TEXTS)
    int8, int4 = (np.abs(Model(load(tmp_path, quantization=q)).embed(TEXTS) - exact).mean() for q in ("int8", "int4"))
    between_texts = np.abs(exact - exact[::-1]).mean()
    assert 1e-6 < int8 < between_texts / 20 and int8 < int4 < between_texts / 2
