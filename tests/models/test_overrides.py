"""An entry's hf_overrides, tokenizer and chat_template."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import transformers as tf

from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.loading.config_overrides import overridden
from manymodal.loading.overlay import Overlay
from manymodal.loading.source import ModelSource
from tests.models.test_checkpoint_files import changed
from tests.support import miniatures, tokenizers
from tests.support.adapters import distance, logprobs_of, served_logprobs, serving_base
from tests.support.gguf_files import converted
from tests.support.oracle import TOLERANCE, our_chat
from tests.support.tiers import slow_but_for

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": miniatures.CONTEXT}
TEMPLATE = (
    "Grüße\n{% for m in messages %}{{ m.content if m.content is string else m.content[0].text }}\n{% endfor %}Reply:"
)


def source(model, **keys):
    return ModelSource(ModelEntry(model=str(model), **keys), Settings(device="cpu"))


def prompt_of(model, **keys):
    family = source(model, **keys).load_family()
    return family.tokenizer.decode(family.build_chat(our_chat(["Hi"])).token_ids)[0]


def test_overrides_reach_each_engine_and_the_description(tiny_text, tmp_path):
    base = changed(tiny_text, tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    overrides = {"rope_scaling": YARN, "rms_norm_eps": 0.1}
    config = tf.AutoConfig.from_pretrained(base, rope_parameters=YARN | {"rope_theta": 50.0}, rms_norm_eps=0.1)
    expected = logprobs_of(tf.AutoModelForCausalLM.from_pretrained(base, config=config))
    assert source(base, hf_overrides=overrides).describe().context_length == 4 * miniatures.CONTEXT
    for keys in ({}, {"engine": "reference"}, {"model_impl": "transformers"}):
        with serving_base(base, hf_overrides=overrides, **keys) as api:
            assert distance(served_logprobs(api, "base"), expected) < TOLERANCE, keys


@pytest.mark.parametrize("stated", [{"rope_theta": 50.0}, {"rope_parameters": {"rope_theta": 50.0}}], ids=str)
@pytest.mark.parametrize(
    ("overrides", "kind", "theta"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "linear", 50),
        ({"rope_parameters": YARN}, "yarn", 50),
        ({"rope_parameters": YARN | {"rope_theta": 7.0}}, "yarn", 7),
        ({"text_config": {"rope_scaling": YARN}}, "yarn", 50),
        ({"rope_theta": 7.0}, "dynamic", 7),
        ({"rope_scaling": None}, "default", 50),
    ],
    ids=str,
)
def test_rope_is_overridden_in_either_spelling_and_layout(stated, overrides, kind, theta):
    key, scaling = (
        "rope_scaling" if "rope_theta" in stated else "rope_parameters",
        {"rope_type": "dynamic", "factor": 3.0},
    )
    stated = stated | {key: stated.get(key, {}) | scaling, "model_type": "llama", "max_position_embeddings": 512}
    flat, nested = overridden(stated, overrides), overridden({"text_config": stated}, overrides)["text_config"]
    for config in (flat, nested):
        rope = tf.LlamaConfig.from_dict(config).rope_parameters
        assert (rope["rope_type"], rope["rope_theta"]) == (kind, theta)


@pytest.mark.parametrize("theta", ["1e6", 0, -5, True, None, float("nan"), float("inf")])
def test_a_base_frequency_that_is_no_positive_number_is_refused_wherever_it_stands(theta):
    given = {"rope_theta": theta}
    for overrides in (given, {"rope_parameters": given}, {"text_config": {"rope_parameters": {"full": given}}}):
        with pytest.raises(LoadError, match="rope_theta in hf_overrides must be a number above 0"):
            overridden({}, overrides)


def test_a_sub_config_is_updated_and_any_other_value_is_replaced():
    stated = {"vision_config": {"a": 1, "b": {"c": 2, "d": 3}}, "id2label": {"0": "x", "1": "y"}}
    overrides = {"vision_config": {"b": {"c": 4}}, "id2label": {"0": "z"}, "new": True}
    assert overridden(stated, overrides) == overrides | {"vision_config": {"a": 1, "b": {"c": 4, "d": 3}}}


def test_a_wrong_override_is_blamed_on_the_model_by_its_own_name(tiny_text):
    with pytest.raises(LoadError, match=f"in {tiny_text} has shape"):
        model = source(tiny_text, hf_overrides={"intermediate_size": 64})
        model.load(model.plan(model.load_family()))


@pytest.mark.parametrize(
    "saved",
    [
        f"{TEMPLATE}\n".encode(),
        TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
        TEMPLATE.encode("utf-16"),
        json.dumps({"chat_template": TEMPLATE}).encode(),
        json.dumps({"chat_template": [{"name": n, "template": TEMPLATE} for n in ("default", "tool_use")]}).encode(),
    ],
    ids=range(5),
)
def test_a_template_file_is_read_however_it_was_saved(tiny_text, tmp_path, saved):
    (path := tmp_path / "template").write_bytes(saved)
    assert prompt_of(tiny_text, chat_template=str(path)) == "Grüße\nHi\nReply:"


@pytest.mark.parametrize("kind", slow_but_for({"smolvlm"}, ["smolvlm", "qwen2_vl", "qwen2_audio", "llava", "gguf"]))
def test_a_given_template_outranks_every_other(miniature, tiny_text, tmp_path, kind):
    makers = {
        "llava": lambda: miniatures.llava(tmp_path),
        "gguf": lambda: converted(tiny_text).write(tmp_path / "a.gguf"),
    }
    model = makers[kind]() if kind in makers else miniature(kind)
    assert prompt_of(model, chat_template=TEMPLATE + "{# long #}" * 500) == "Grüße\nHi\nReply:"


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("./tempalte.jinja", "is not a file"),
        ("{{ .Prompt }}", "syntax error on line 1"),
        (None, "no chat template"),
    ],
)
def test_what_is_no_template_is_refused(tiny_text, given, named):
    with pytest.raises(LoadError, match=named):
        source(tiny_text, chat_template=given or str(tiny_text / "config.json")).load_family()


def test_an_entrys_template_variables_yield_to_a_chats_own(tiny_text):
    template, defaults = TEMPLATE + "{{ mood }}{% if thinking %}!{% endif %}", {"mood": "calm", "thinking": True}
    family = source(tiny_text, chat_template=template, chat_template_kwargs=defaults).load_family()
    for own, ending in (({}, "calm!"), ({"mood": "glad"}, "glad!"), ({"enable_thinking": False}, "calm")):
        assert family.render(replace(our_chat(["Hi"]), template_variables=own)).endswith(f"Reply:{ending}")
    with pytest.raises(LoadError, match="cannot set 'messages'"):
        source(tiny_text, chat_template_kwargs={"messages": []}).load_family()


def test_a_family_with_a_format_of_its_own_refuses_a_template(miniature):
    with pytest.raises(LoadError, match="chat format is fixed"):
        source(miniature("qwen"), chat_template=TEMPLATE).load_family()


@pytest.mark.parametrize("is_gguf", [False, True])
def test_another_tokenizer_is_used_as_transformers_reads_it(miniature, tmp_path, is_gguf):
    model = converted(miniature("qwen2")).write(tmp_path / "a.gguf") if is_gguf else miniature("qwen2")
    tokenizers.sentencepiece_like(TEMPLATE).save_pretrained(other := tmp_path / "other")
    expected = tf.AutoTokenizer.from_pretrained(other).encode("Grüße\nHi\nReply:", add_special_tokens=False)
    assert list(source(model, tokenizer=str(other)).load_family().build_chat(our_chat(["Hi"])).token_ids) == expected


def test_a_tokenizer_with_no_template_leaves_the_models_and_one_that_cannot_serve_is_refused(tiny_text, tmp_path):
    with pytest.raises(LoadError, match=r"Its tokenizer .* no vocabulary"):
        source(tiny_text, tokenizer=str(tmp_path)).load_family()
    tokenizers.byte_level(None).save_pretrained(tmp_path)
    assert prompt_of(tiny_text, tokenizer=str(tmp_path)) == prompt_of(tiny_text)
    with pytest.raises(LoadError, match="but the model has 100"):
        source(tiny_text, tokenizer=str(tmp_path), hf_overrides={"vocab_size": 100}).load_family()


def test_a_tokenizer_is_named_by_its_folder(tiny_text):
    with pytest.raises(LoadError, match="Name the folder that holds it"):
        source(tiny_text, tokenizer=str(tiny_text / "tokenizer.json")).load_family()


def test_a_dead_daemons_temporary_folder_is_removed_and_a_live_ones_is_kept(tiny_text, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    live = Overlay(Checkpoint(tiny_text))
    dead = shutil.copytree(live.folder, f"{live.folder}dead", symlinks=True)
    for folder in (live.folder, dead):
        os.utime(folder, (0, 0))
    new = Overlay(Checkpoint(tiny_text))
    assert set(tmp_path.iterdir()) == {live.folder, new.folder} and new.config == live.config
