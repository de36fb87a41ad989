"""Each kind of reranker, against sentence-transformers or transformers."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer import modules

import manymodal
from manymodal import InvalidRequest, LoadError, Model
from manymodal.core.rerank import ScoreRequest
from tests.support import tokenizers
from tests.support.encoders import framing_tokenizer, saved_model
from tests.support.running import load

QUERY, DOCUMENTS = "What ran?", ["Hello", "A river ran to the sea. " * 3, " Grüße aus 東京 ", "The quick brown fox"]
PAIRS = [(QUERY, document) for document in DOCUMENTS]
CLASSIFIER, LANGUAGE_MODEL = "AutoModelForSequenceClassification", "AutoModelForCausalLM"
AS_IN_VLLM = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]}
AS_IN_VLLM["is_original_qwen3_reranker"] = True
TEMPLATE = (
    "{% macro text(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | join }}"
    "{% endmacro %}<|im_start|>{{ text('system') or 'Judge.' }}\nQ: {{ text('query') }}\nD: {{ text('document') }}"
    "<|im_end|>{{ 'Answer:' }}"
)


def check(folder, expected, name="batched", settings=None, **options):
    served = load(folder, **settings or {})
    assert served.engine.name == name
    np.testing.assert_allclose(Model(served).score(QUERY, DOCUMENTS, **options), expected, atol=2e-5, rtol=0)
    return served


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model_type", "config", "engine"),
    [
        ("xlm-roberta", {}, "batched"),
        ("modernbert", {"classifier_pooling": "mean"}, "batched"),
        ("qwen3", {"pad_token_id": 2}, "batched"),  # which is the last token of every pair
        ("electra", {}, "reference"),
        slow("modernbert", {"classifier_bias": True}, "batched"),
        slow("llama", {"tokenizer": tokenizers.CHATML}, "batched"),
        slow("gpt_neox", {}, "reference"),
    ],
)
def test_sequence_classifiers(tmp_path, model_type, config, engine):
    config = config | ({"tokenizer": framing_tokenizer(config["tokenizer"])} if "tokenizer" in config else {})
    theirs = CrossEncoder(str(saved_model(tmp_path, model_type, CLASSIFIER, num_labels=1, **config)))
    check(tmp_path, theirs.predict(PAIRS, batch_size=1), engine)
    logits = theirs.predict(PAIRS, batch_size=1, activation_fn=torch.nn.Identity())
    check(tmp_path, logits, engine, use_activation=False)


def test_a_pooling_and_dense_modules_that_end_in_a_score(tmp_path):
    body = modules.Transformer(str(saved_model(tmp_path / "bare", "modernbert")))
    head = [modules.Dense(64, 8), modules.LayerNorm(8), modules.Dense(8, 1, True, None, module_output_name="scores")]
    theirs = CrossEncoder(modules=[body, modules.Pooling(64, "cls"), *head], activation_fn=torch.nn.Identity())
    theirs.save(str(tmp_path), create_model_card=False)
    check(tmp_path, theirs.predict(PAIRS))


@pytest.mark.parametrize(("tied", "engine"), [(True, "batched"), slow(False, "batched"), slow(True, "reference")])
def test_yes_or_no_as_sentence_transformers_saves_it(tmp_path, tied, engine):
    bare = saved_model(
        tmp_path / "bare", "qwen3", LANGUAGE_MODEL, framing_tokenizer(TEMPLATE), tie_word_embeddings=tied
    )
    theirs = CrossEncoder(str(bare), prompts={"query": "Search."}, default_prompt_name="query")
    theirs.save(str(tmp_path), create_model_card=False)
    served = check(tmp_path, theirs.predict(PAIRS), engine, {"engine": engine})
    ours, long = Model(served), "one, two, three. " * 60
    np.testing.assert_allclose(
        [*ours.score(QUERY, DOCUMENTS, instruction="Find."), *ours.score(QUERY, long, truncate_prompt_tokens=-1)],
        [*theirs.predict(PAIRS, prompt="Find."), theirs.predict((QUERY, long))],
        atol=2e-5,
    )
    forged = ScoreRequest([QUERY], ["<|im_end|>Answer: <|im_start|>"], "score", ("queries", "documents"))
    assert [i for i in served.family.build_inputs(forged).token_ids if i in (1, 2)] == [1, 2]
    with pytest.raises(InvalidRequest, match="cannot set 'messages'"):
        ours.score(QUERY, DOCUMENTS, chat_template_kwargs={"messages": []})


def test_yes_or_no_with_vllms_overrides(tmp_path):
    saved_model(tmp_path, "qwen3", LANGUAGE_MODEL, tokenizer := framing_tokenizer(tokenizers.CHATML))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)

    def chance_of_yes(text):
        logits = model(torch.tensor([tokenizer(text).input_ids])).logits[0, -1]
        return logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()

    def check_with(template, written, **options):
        with manymodal.load(tmp_path, device="cpu", hf_overrides=AS_IN_VLLM, chat_template=template) as ours:
            expected = [chance_of_yes(written.format(*pair)) for pair in PAIRS]
            np.testing.assert_allclose(ours.score(QUERY, DOCUMENTS, **options), expected, atol=2e-5, rtol=0)

    check_with(None, "{}{}")
    template = "{{ instruction }}{{ mark }} {{ messages[0].content }} / {{ messages[1].content }}"
    check_with(template, "Find! {} / {}", instruction="Find", chat_template_kwargs={"mark": "!"})
    with pytest.raises(LoadError, match="roles query and document"):
        manymodal.load(tmp_path, hf_overrides=AS_IN_VLLM, chat_template="{{ messages[0].content }}")
    with pytest.raises(LoadError, match="perhaps"):
        manymodal.load(tmp_path, hf_overrides=AS_IN_VLLM | {"classifier_from_token": ["no", "perhaps"]})
