"""A small request cannot ask for a vast reply, and a long list costs little to refuse."""

import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from manymodal.core.errors import InvalidRequest
from manymodal.core.events import Finish, Reasoning, Text, Usage
from manymodal.core.prompt import Prompt
from manymodal.core.reply_size import check_reply_size
from manymodal.core.sampling import Sampling
from manymodal.dialects.chat_reply import ChatReply
from manymodal.dialects.chat_request import ChatBody
from manymodal.dialects.completions import CompletionBody
from tests.support.http import CHAT, COMPLETIONS, content, error_of, user
from tests.support.running import wait_until


@pytest.mark.parametrize("stream", [False, True])
def test_a_vast_reply_is_refused_before_any_work(scripted, stream):
    for route, fields, param in [
        (COMPLETIONS, {"prompt": [9] * 500, "echo": True, "logprobs": 20, "n": 128}, "logprobs"),
        (COMPLETIONS, {"prompt": [[9] * 500] * 128, "prompt_logprobs": 20}, "prompt_logprobs"),
        (CHAT, {"messages": [user("7" * 400)], "prompt_logprobs": 20, "n": 128}, "prompt_logprobs"),
        *[(CHAT, {"logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 400}, "logprobs")] * (not stream),
    ]:
        error = error_of(scripted.post(route, stream=stream, **fields))
        assert error["param"] == param and "the limit is 600,000" in error["message"]
    assert not scripted.model.engine.jobs


def test_a_huge_max_tokens_counts_only_if_the_reply_must_reach_it():
    asked = {"max_tokens": 1_000_000, "logprobs": 20}
    check_reply_size([(Prompt([9]), Sampling(**asked, stop_token_ids=frozenset([2])))] * 8)
    for bound_to_go_on in ({}, {"stop_token_ids": frozenset([2]), "min_tokens": 50_000}):
        with pytest.raises(InvalidRequest, match="logprobs"):
            check_reply_size([(Prompt([9]), Sampling(**asked, **bound_to_go_on))])
    with pytest.raises(InvalidRequest, match="repeat more than"):
        check_reply_size([(Prompt([9] * 40_000), Sampling(1, return_token_ids=True))] * 128)


def test_a_reply_that_outgrows_its_estimate_is_stopped(api, monkeypatch):
    monkeypatch.setattr("manymodal.core.reply_size.LOGPROBS", 50)
    monkeypatch.setattr("manymodal.core.reply_size._LIKELY_TOKENS", 1)
    fields = {"logprobs": True, "top_logprobs": 9, "allowed_token_ids": [9]}
    api.chat(**fields, max_tokens=5)
    assert "the limit is 50" in error_of(api.post(**fields, max_tokens=6))["message"]


def test_a_response_counts_its_logprobs_streamed_or_not(api, monkeypatch):
    def respond(tokens, **fields):
        asked = {"input": "Hi", "top_logprobs": 9, "allowed_token_ids": [9], "max_output_tokens": tokens}
        return api.http.post("/v1/responses", json={"model": api.model.name} | asked | fields)

    monkeypatch.setattr("manymodal.core.reply_size.LOGPROBS", 50)
    assert "the limit is 50" in error_of(respond(6, stream=True))["message"]
    monkeypatch.setattr("manymodal.core.reply_size._LIKELY_TOKENS", 1)
    assert respond(5).is_success
    assert "the limit is 50" in error_of(respond(6))["message"]
    last = json.loads(respond(6, stream=True).text.rpartition("data: ")[2])
    assert last["type"] == "response.failed" and "the limit is 50" in last["response"]["error"]["message"]


def test_detokenize_has_a_limit(scripted, monkeypatch):
    monkeypatch.setattr("manymodal.server.api.tokenizer.DETOKENIZED_BYTES", 20)
    assert scripted.http.post("/detokenize", json={"tokens": [2] * 2}).json() == {"prompt": "<|im_end|>" * 2}
    assert "30 bytes" in error_of(scripted.http.post("/detokenize", json={"tokens": [2] * 3}))["message"]


def test_collected_text_takes_little_more_than_its_own_size():
    reply = ChatReply(ChatBody(messages=[user("Hi")]), "model")
    tracemalloc.start()
    for count in range(10_000):
        reply.collect(0, Reasoning("hmm ", Usage(1, count)) if count < 5000 else Text("word", (), Usage(1, count), 9))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    reply.collect(0, Finish("stop", Usage()))
    assert content(reply.whole()) == "word" * 5000
    assert held < 3 * 40_000


@pytest.mark.parametrize(
    ("name", "item"),
    [
        ("stop", 1),
        ("bad_words", 1),
        ("stop_token_ids", ""),
        ("allowed_token_ids", ""),
        ("logit_bias", 1),
        ("logit_bias", None),
        ("prompt", ""),
    ],
)
def test_a_long_list_of_the_wrong_things_is_refused_in_proportion(name, item):
    items = dict.fromkeys(range(100_000), "") if item is None else [item] * 100_000
    raw = json.dumps({"prompt": "Hi", name: items}).encode()
    tracemalloc.start()
    with pytest.raises(InvalidRequest) as raised:
        CompletionBody.parse(raw)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert raised.value.param == name
    assert peak < 20 * len(raw)


def test_long_texts_are_tokenized_one_at_a_time(scripted, monkeypatch):
    gate, started = threading.Event(), []

    def held(text, **options):
        if len(text) > 2:
            started.append(threading.get_ident())
            assert gate.wait(30)
        return [9]

    def tokenize(text):
        return scripted.http.post("/tokenize", json={"prompt": text}).json()["count"]

    monkeypatch.setattr(scripted.model.family.tokenizer, "encode", held)
    with ThreadPoolExecutor(3) as pool:
        counts = pool.map(tokenize, ["7" * 200_000] * 3)
        wait_until(lambda: scripted.in_flight == 3)
        assert tokenize("Hi") == 1
        gate.set()
    assert (list(counts), len(set(started))) == ([1] * 3, 1)
