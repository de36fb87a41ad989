"""Embeddings against sentence-transformers, and their place beside the chat models."""

import base64
import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from manymodal import InvalidRequest, LoadError, Model
from manymodal.families.embedding.bert import BertEncoder
from manymodal.families.embedding.own_ids import why_not_own
from manymodal.tokenizing.tokenizer import Tokenizer
from tests.support import tokenizers
from tests.support.http import error_of, serving_on_demand, user, validate
from tests.support.outside import downloaded
from tests.support.running import load, wait_until

ROUTE = "/v1/embeddings"
TEXTS = ["Hello", "A river ran to the sea. " * 3, "  Grüße aus 東京 [SEP] 😀 ", " ", "Why is the sky blue?"]
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}


@pytest.fixture(scope="module")
def mini_lm():
    return downloaded("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def library(mini_lm):
    return SentenceTransformer(str(mini_lm), device="cpu")


@pytest.fixture(scope="module")
def api(mini_lm, tiny_text):
    with serving_on_demand(f"mini={mini_lm}", f"chat={tiny_text}", max_loaded_models=1) as api:
        yield api


@pytest.fixture
def saved(library, tmp_path):
    """Saves a miniature with MiniLM's tokenizer, and gives it as sentence-transformers runs it."""

    def save(model_type, *later, config=None, **options):
        torch.manual_seed(0)
        sizes = SIZES | {"vocab_size": len(library.tokenizer), "max_position_embeddings": 64, "pad_token_id": 0}
        stock = transformers.AutoConfig.for_model(model_type, initializer_range=0.2, **sizes, **config or {})
        transformers.AutoModel.from_config(stock).save_pretrained(tmp_path / "bare")
        library.tokenizer.save_pretrained(tmp_path / "bare")
        model = SentenceTransformer(modules=[modules.Transformer(str(tmp_path / "bare")), *later], **options)
        model.save(str(tmp_path / "model"), create_model_card=False)
        return model

    return save


def embed(api, given, **fields):
    reply = api.sdk.embeddings.create(model="mini", input=given, **fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data], np.float32)


def post(api, **fields):
    return api.http.post(ROUTE, json={"model": "mini", "input": "Hello", **fields})


def test_minilm_matches_sentence_transformers(api, library):
    texts = [*TEXTS, "word " * 254]
    np.testing.assert_allclose(embed(api, texts), library.encode(texts), atol=1e-4, rtol=0)


def test_every_shape_of_input_and_output_gives_the_same(api, library):
    ids, expected = library.tokenizer(TEXTS).input_ids, embed(api, TEXTS)
    assert np.array_equal(embed(api, ids), expected)
    assert np.array_equal(embed(api, ids[1]), expected[1:2])
    assert np.array_equal(embed(api, TEXTS[1]), expected[1:2])
    reply = post(api, input=TEXTS).json()
    validate(reply, "CreateEmbeddingResponse")
    assert np.array_equal([item["embedding"] for item in reply["data"]], expected)
    assert reply["usage"] == dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, ids)))
    packed = post(api, encoding_format="base64").json()["data"][0]["embedding"]
    assert base64.b64decode(packed) == expected[0].astype("<f4").tobytes()
    short = expected[:, :32] / np.linalg.norm(expected[:, :32], axis=1, keepdims=True)
    np.testing.assert_allclose(embed(api, TEXTS, dimensions=32), short, atol=1e-6)


def test_requests_share_a_batch_and_one_that_leaves_is_dropped(api, monkeypatch):
    alone, batches, gate, run = embed(api, TEXTS), [], threading.Event(), BertEncoder.__call__

    def held(encoder, inputs):
        batches.append(len(inputs))
        assert gate.wait(30)
        return run(encoder, inputs)

    monkeypatch.setattr(BertEncoder, "__call__", held)
    engine = api.catalog.find("mini").model.engine
    with ThreadPoolExecutor(len(TEXTS)) as pool:
        with api.open_socket(ROUTE, input=["word " * 254] * 100):
            wait_until(lambda: batches)
        wait_until(lambda: sum(engine.load()) == 0)
        together = pool.map(lambda text: embed(api, text), TEXTS)
        wait_until(lambda: engine._inbox.qsize() == len(TEXTS))
        gate.set()
    assert np.array_equal(np.concatenate(list(together)), alone)
    assert batches == [2, len(TEXTS)]


def test_an_input_that_fails_spoils_no_other_request(api, monkeypatch):
    alone, batches, gate, run = embed(api, TEXTS), [], threading.Event(), BertEncoder.__call__

    def faulty(encoder, inputs):
        batches.append(len(inputs))
        assert gate.wait(30)
        if any(7 in ids for ids in inputs):
            raise RuntimeError("out of memory")
        return run(encoder, inputs)

    monkeypatch.setattr(BertEncoder, "__call__", faulty)
    engine = api.catalog.find("mini").model.engine
    with ThreadPoolExecutor(3) as pool:
        pool.submit(embed, api, "Hello")
        wait_until(lambda: batches)
        good, bad = pool.submit(embed, api, TEXTS), pool.submit(post, api, input=[[101, 7, 102]] * 100)
        wait_until(lambda: engine._inbox.qsize() == 2)
        gate.set()
    assert np.array_equal(good.result(), alone)
    assert bad.result().status_code == 500


def test_a_token_that_only_the_tokenizer_knows_is_refused(saved, tmp_path):
    model = saved("bert", modules.Pooling(24))
    model.tokenizer.add_tokens(["<unheard>"])
    model.tokenizer.save_pretrained(tmp_path / "model")
    with pytest.raises(InvalidRequest, match=r"input\[1\].* 30522"):
        Model(load(tmp_path / "model")).embed(["Hello", "<unheard>"])


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"input": ["Hello", "word " * 255]}, "256 tokens. However, input[1] has 257"),
        ({"input": [101, *[7] * 255, 102]}, "256 tokens"),
        ({"input": [[101, 102], [30522]]}, "input[1]: token id 30522 is outside"),
        ({"input": [-1]}, "token id -1"),
        ({"input": ""}, "empty"),
        ({"input": []}, "empty"),
        ({"input": [[7], []]}, "input[1] is empty"),
        ({"input": ["a", 7]}, "must be a string"),
        ({"input": [True]}, "must be a string"),
        ({"input": None}, "required"),
        ({"input": ["a"] * 2049}, "the limit is 2048"),
        ({"dimensions": 385}, "only 384"),
        ({"dimensions": 0}, "greater than or equal to 1"),
        ({"encoding_format": "hex"}, "base64"),
        ({"truncate_prompt_tokens": 2}, "more than the 2 tokens"),
        ({"truncate_prompt_tokens": 0}, "at least 1"),
        ({"normalize": False}, "normalises"),
        ({"instruction": "Find"}, "not supported"),
    ],
)
def test_refusals_name_the_cause(api, fields, reason):
    error = error_of(post(api, **fields))
    assert reason in error["message"] and error["param"] == next(iter(fields))


def test_the_wrong_model_for_a_job_names_the_right_ones(api):
    assert [(card.id, card.task) for card in api.sdk.models.list()] == [("mini", "embedding"), ("chat", "chat")]
    assert error_of(post(api, model="chat"))["message"].endswith("cannot make embeddings. These can: mini.")
    asked = {route: {"messages": [user("Hi")]} for route in ("chat/completions", "messages", "messages/count_tokens")}
    for route, body in (asked | {"completions": {"prompt": "Hi"}, "responses": {"input": "Hi"}}).items():
        limit = {"max_tokens": 1} if route == "messages" else {}
        response = api.http.post(f"/v1/{route}", json={"model": "mini", **body, **limit})
        assert response.status_code == 400 and "These can: chat." in response.text
    response = api.http.post("/v1/audio/transcriptions", data={"model": "mini"}, files={"file": b"RIFF"})
    assert error_of(response)["message"].endswith("No model served here can.")
    assert api.http.post("/tokenize", json={"model": "mini", "prompt": "Hello"}).json()["tokens"] == [101, 7592, 102]


def test_it_is_evicted_and_counted_like_a_chat_model(api, mini_lm):
    def metric(name):
        lines = api.http.get("/metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f'manymodal_{name}{{model="mini"}}'))

    before = embed(api, "Hello")
    assert 90e6 < metric("model_memory_bytes") < 120e6
    api.chat(model="chat")
    assert metric("model_memory_bytes") == 0
    tokens = metric("prompt_tokens_total")
    assert np.array_equal(embed(api, "Hello"), before)
    wait_until(lambda: metric("prompt_tokens_total") == tokens + 3)
    with pytest.raises(LoadError, match="Raise --memory-budget"):
        load(mini_lm, memory_budget="50MiB")


@pytest.mark.parametrize(
    ("model_type", "config", "engine"),
    [("bert", {}, "batched"), ("roberta", {}, "batched"), ("olmo", {"num_key_value_heads": 1}, "reference")],
)
def test_every_pooling_and_what_follows_it(saved, tmp_path, caplog, model_type, config, engine):
    pooling = modules.Pooling(24, modules.Pooling.POOLING_MODES, include_prompt=False)
    later = [modules.Dense(144, 20, use_residual=True), modules.Dense(20, 20, False, None), modules.LayerNorm(20)]
    prompt = {"prompts": {"query": "Find this: "}, "default_prompt_name": "query"}
    texts = [*TEXTS, "a [PAD] inside"]
    expected = saved(model_type, pooling, *later, config=config, **prompt).encode(texts)
    served = load(tmp_path / "model")
    assert served.engine.name == engine
    assert ("goes to the reference engine" in caplog.text) == (engine == "reference")
    np.testing.assert_allclose(Model(served).embed(texts), expected, atol=1e-4, rtol=0)
    np.testing.assert_allclose(Model(served).embed(texts, dimensions=5), expected[:, :5], atol=1e-4, rtol=0)
    with pytest.raises(InvalidRequest, match=f"is {63 if model_type == 'roberta' else 64} tokens"):
        Model(served).embed([101, *[7] * 63, 102])


@pytest.mark.parametrize(
    ("name", "edit", "reason"),
    [
        ("modules.json", lambda steps: [*steps, {"path": "", "type": "own.Module"}], "own.Module"),
        ("modules.json", lambda steps: [steps[0], steps[1] | {"path": "../1_Pooling"}], "plain subfolders"),
        ("modules.json", lambda steps: [steps[0], steps[1] | {"path": "absent"}], "absent/config.json is missing"),
        ("modules.json", lambda steps: [], "states its pooling"),
        ("1_Pooling/config.json", lambda config: {"pooling_mode": "median"}, "median"),
        ("config.json", lambda config: config | {"auto_map": {"AutoModel": "own.Model"}}, "never run"),
        ("config.json", lambda config: config | {"position_embedding_type": "relative_key"}, "relative_key"),
        ("sentence_bert_config.json", lambda config: config | {"query_length": 8}, "query_length"),
    ],
)
def test_a_recipe_that_cannot_be_followed_exactly_is_refused(mini_lm, tmp_path, name, edit, reason):
    folder = shutil.copytree(mini_lm, tmp_path / "copy", copy_function=lambda a, b: Path(b).symlink_to(a))
    content = edit(json.loads((folder / name).read_text()))
    (folder / name).unlink()
    (folder / name).write_text(json.dumps(content))
    with pytest.raises(LoadError, match=reason):
        load(folder)


def test_openais_token_ids_are_refused_with_the_setting_that_mends_it(api):
    for ids in ([[15339, 1917]], [15339, 1917], [[101, 7592, 102], [101, 7592]], [[102]], [[99_999]]):
        assert "check_embedding_ctx_length=False" in error_of(post(api, input=ids))["message"]
    bare = {"extra_body": {"add_special_tokens": False}}
    assert np.array_equal(embed(api, [7592], **bare), embed(api, "Hello", **bare))
    assert not np.array_equal(embed(api, "Hello"), embed(api, "Hello", **bare))


def test_ids_whose_special_tokens_prove_little_must_be_the_tokenizers_own_spelling():
    plain, marked = Tokenizer(tokenizers.byte_level()), Tokenizer(tokenizers.sentencepiece_like())
    assert "no special tokens" in why_not_own(plain.encode("Hello there"), plain)
    assert why_not_own(marked.encode("Hello there, 東京!", add_special_tokens=True), marked) is None
    assert "would not write" in why_not_own([0, *range(270, 290)], marked)


def test_a_cut_keeps_the_special_tokens_and_is_named(api, library):
    text = "one two three four five six " * 50
    ids = library.tokenizer(text, verbose=False).input_ids
    for fields, kept in [
        ({"truncate_prompt_tokens": -1}, [*ids[:255], 102]),
        ({"truncate_prompt_tokens": 5}, [*ids[:4], 102]),
        ({"truncate_prompt_tokens": 5, "truncation_side": "left"}, [101, *ids[-4:]]),
    ]:
        for inputs in (["Hello", text], [[101, 7592, 102], ids], ["Hello", text * 400]):
            response = post(api, input=inputs, **fields)
            assert response.headers["x-manymodal-truncated"] == "input[1]"
            assert response.json()["usage"]["prompt_tokens"] == 3 + len(kept)
            assert np.array_equal(response.json()["data"][1]["embedding"], embed(api, kept)[0])
    assert "x-manymodal-truncated" not in post(api, truncate_prompt_tokens=-1).headers
    assert error_of(post(api, input=text, truncate_prompt_tokens=300))["code"] == "context_length_exceeded"


def test_the_option_that_the_refusal_names_cuts_as_sentence_transformers_does(api, library, mini_lm, tiny_text):
    text = "A river ran to the sea. " * 60
    option, value = re.search(r"--model-option (\w+)=(\w+)", error_of(post(api, input=text))["message"]).groups()
    with serving_on_demand(f"mini={mini_lm}", f"chat={tiny_text}", model_options={option: value}) as cutting:
        np.testing.assert_allclose(embed(cutting, text), library.encode([text]), atol=1e-4, rtol=0)
        assert post(cutting, input=text).headers["x-manymodal-truncated"] == "input[0]"
        cutting.chat(model="chat")
    with pytest.raises(LoadError, match="true or false"):
        load(mini_lm, model_options={option: "sometimes"})


def test_vllms_packings_and_the_limit_on_floats(api, monkeypatch):
    packed = post(api, encoding_format="base64", embed_dtype="float16", endianness="big").json()["data"][0]["embedding"]
    assert base64.b64decode(packed) == embed(api, "Hello").astype(">f2").tobytes()
    monkeypatch.setattr("manymodal.families.embedding.family.EMBEDDING_FLOATS", 384 * 2)
    assert "base64" in error_of(post(api, input=["a"] * 3))["message"]
    assert post(api, input=["a"] * 2).is_success and post(api, input=["a"] * 3, encoding_format="base64").is_success


def test_the_library_cuts_and_normalises_on_request(saved, tmp_path):
    reference = saved("bert", modules.Pooling(24))
    ours = Model(load(tmp_path / "model")).embed("word " * 99, truncate_prompt_tokens=-1, normalize=True)
    np.testing.assert_allclose(ours, reference.encode(["word " * 99], normalize_embeddings=True), atol=1e-4, rtol=0)
