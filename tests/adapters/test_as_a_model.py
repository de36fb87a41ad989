"""A PEFT folder that is given as the model, and an adapter that lies beside its base's weights."""

import gc
import shutil

import peft
import pytest
import torch
import transformers as tf

import manymodal
from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.errors import LoadError
from manymodal.loading.source import ModelSource
from tests.models.test_checkpoint_files import changed
from tests.support import tokenizers
from tests.support.adapters import SEVEN, distance, logprobs_of, rewritten, served_logprobs, serving_base, trained
from tests.support.local_hub import local_hub
from tests.support.oracle import TOLERANCE, Oracle, assert_matches, our_chat
from tests.support.pictures import drawing
from tests.support.running import alone, greedy, load
from tests.support.tiers import slow_but_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
each_engine = pytest.mark.parametrize("engine", slow_but_for({"batched"}, ["batched", "reference"]))

_TRAINED = {
    "factors everywhere": {"target_modules": [*SEVEN, "embed_tokens", "lm_head"]},
    "whole tensors": {"modules_to_save": ["embed_tokens", "norm"]},
    "more tokens": {"modules_to_save": ["embed_tokens", "lm_head"], "tokens": 450},
    "more tokens, untrained": {"tokens": 450},
}


@pytest.mark.parametrize("what", slow_but_for({"factors everywhere"}, _TRAINED))
def test_it_answers_as_peft_on_each_engine(miniature, tmp_path, what):
    expected = logprobs_of(trained(miniature("qwen3"), tmp_path, **_TRAINED[what]))
    for engine in ("batched", "reference"):
        with serving_base(tmp_path, engine=engine) as api:
            assert distance(served_logprobs(api, "base"), expected) < TOLERANCE, engine


@each_engine
def test_one_beside_weights_is_applied_to_those_once(miniature, tmp_path, engine):
    trained(base := miniature("llama3"), tmp_path / "lora", bias="all")
    both = rewritten(tmp_path / "lora", tmp_path / "both", base_model_name_or_path="/where/it/was/trained")
    shutil.copytree(base, both, dirs_exist_ok=True)
    expected = logprobs_of(peft.PeftModel.from_pretrained(tf.AutoModelForCausalLM.from_pretrained(base), both))
    with serving_base(both, engine=engine) as api:
        assert distance(served_logprobs(api, "base"), expected) < TOLERANCE


@each_engine
def test_a_trained_tower_sees_as_it_does_in_peft(tiny_vision, tmp_path, engine):
    oracle, parts = Oracle(tiny_vision, vision=True), [drawing("red"), "What is it?"]
    oracle.model = trained(tiny_vision, tmp_path, tf.AutoModelForImageTextToText, target_modules=["q_proj", "fc1"])
    job = greedy(model := load(tmp_path, engine=engine, dtype="float32"), our_chat(parts))
    assert_matches(job, alone(model, job), oracle.generate(parts, eos_token_id=None))


@each_engine
def test_an_embedding_model_takes_its_pooling_from_the_adapters_folder(tmp_path, engine):
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
    tf.BertModel(tf.BertConfig(vocab_size=437, **sizes)).save_pretrained(base := tmp_path / "base")
    (tokenizer := tokenizers.byte_level()).save_pretrained(base)
    adapted = trained(base, folder := tmp_path / "lora", tf.AutoModel, target_modules=["query", "dense"])
    steps = '[{"path": "", "type": "sentence_transformers.models.Transformer"},'
    (folder / "modules.json").write_text(
        steps + '{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]'
    )
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 24, "pooling_mode_mean_tokens": true}')
    expected = adapted(**tokenizer("A river", return_tensors="pt")).last_hidden_state[0].mean(0).detach()
    with manymodal.load(folder, engine=engine, dtype="float32", device="cpu") as model:
        assert distance(torch.as_tensor(model.embed(["A river"])[0]), expected) < 1e-4


@pytest.fixture(scope="module")
def lora(tiny_text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return folder, logprobs_of(trained(tiny_text, folder))


def test_its_own_tokenizer_and_template_are_used_and_no_file_of_the_users_is_touched(tiny_text, lora, tmp_path):
    folder = rewritten(lora[0], tmp_path / "lora")
    (own := tokenizers.sentencepiece_like("Q: {{ messages[0].content }} A:")).save_pretrained(folder)
    before = {path: path.read_bytes() for path in (*folder.iterdir(), *tiny_text.iterdir())}
    source = ModelSource(ModelEntry(model=str(folder)), Settings())
    family = source.load_family()
    assert list(family.build_chat(our_chat(["Hi"])).token_ids) == own.encode("Q: Hi A:", add_special_tokens=False)
    assert source.describe() == family.description
    assert tiny_text / "config.json" in source.version()
    shown = family.checkpoint.folder
    del family
    gc.collect()
    assert not shown.exists() and before == {path: path.read_bytes() for path in before}


def test_one_on_a_hub_is_a_model_or_an_adapter_and_stays_so_offline(tiny_text, lora, tmp_path, monkeypatch):
    with local_hub(tmp_path / "repository", tmp_path / "cache", monkeypatch) as hub:
        shutil.copytree(lora[0], hub.folder, dirs_exist_ok=True)
        (hub.folder / "optimizer.pt").write_text("large")
        with serving_base(tiny_text, {"lora": "org/name"}) as api:
            assert distance(served_logprobs(api, "lora"), lora[1]) < TOLERANCE
        with serving_base("org/name") as api:
            assert distance(served_logprobs(api, "base"), lora[1]) < TOLERANCE
        assert "optimizer.pt" not in hub.downloaded
        hub.trouble = lambda method, path: pytest.fail("it is offline")
        assert load("org/name", offline=True).family.checkpoint.adapter
        ModelSource(ModelEntry(model=str(tiny_text)), Settings(offline=True)).read_adapter("lora", "org/name")


@pytest.mark.parametrize(
    ("config", "settings", "named"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"base_model_name_or_path": None}, {}, "names no base"),
        ({"base_model_name_or_path": "/gone/since"}, {}, "adapter for /gone/since, which cannot be loaded"),
        ({}, {"engine": "vllm"}, "vllm engine is not given"),
    ],
    ids=str,
)
def test_one_that_cannot_be_applied_is_refused(lora, tmp_path, config, settings, named):
    with pytest.raises(LoadError, match=named):
        load(rewritten(lora[0], tmp_path / "lora", **config), **settings)


@each_engine
def test_one_that_was_trained_as_a_classifier_is_a_reranker(tiny_text, tmp_path, engine):
    base = changed(tiny_text, tmp_path / "base", pad_token_id=0, num_labels=1)
    model = trained(base, tmp_path / "lora", tf.AutoModelForSequenceClassification, task_type="SEQ_CLS")
    changed(tiny_text, base, pad_token_id=0)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizers.byte_level().save_pretrained(tmp_path / "merged")

    def score(name):
        with manymodal.load(tmp_path / name, engine=engine, dtype="float32", device="cpu") as reranker:
            return reranker.score("A river", "The sea")[0]

    assert score("lora") == pytest.approx(score("merged"), abs=1e-4)
    with pytest.raises(LoadError, match=r"score\.weight"):
        load(rewritten(tmp_path / "lora", tmp_path / "mislabelled", task_type="CAUSAL_LM"), engine=engine)
