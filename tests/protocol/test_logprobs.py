"""Logprobs, legacy completions and the tokenizer routes."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import miniatures, tokenizers
from tests.support.http import COMPLETIONS, content, deltas, error_of, serving
from tests.support.miniatures import END_IDS, VOCABULARY
from tests.support.oracle import TOLERANCE
from tests.support.running import load

HARNESS = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
LONG = "The quick brown fox jumps over the lazy dog. " * 30


def encode(api, text):
    return api.http.post("/tokenize", json={"prompt": text}).json()["tokens"]


@pytest.fixture(scope="module")
def starts_with_bos(tmp_path_factory):
    folder = miniatures.text_model(tmp_path_factory.mktemp("bos"), tokenizer=tokenizers.sentencepiece_like())
    with serving(load(folder)) as api:
        yield api


def test_chat_logprobs_have_an_entry_for_each_token(api):
    fields = {"logprobs": True, "top_logprobs": 5, "seed": 2, "max_tokens": 20}
    reply = api.chat(**fields)
    entries = reply["choices"][0]["logprobs"]["content"]
    assert len(entries) == reply["usage"]["completion_tokens"]
    for entry in entries:
        scores = [other["logprob"] for other in entry["top_logprobs"]]
        assert len(scores) == 5
        assert scores == sorted(scores, reverse=True)
        assert math.isfinite(entry["logprob"])
    streamed = [chunk["choices"][0]["logprobs"] for chunk in api.stream(**fields)]
    assert [entry for scores in streamed if scores for entry in scores["content"]] == entries


def test_a_token_that_is_part_of_a_character_gives_its_own_bytes(api):
    reply = api.chat(logprobs=True, max_tokens=1, logit_bias={encode(api, "é")[0]: 100})
    (entry,) = reply["choices"][0]["logprobs"]["content"]
    assert (entry["token"], entry["bytes"], content(reply)) == ("bytes:\\xc3", [0xC3], "")


def test_a_prompt_may_be_text_or_ids_singly_or_in_a_list(api):
    texts = ["Once upon a time", "The quick brown fox"]
    ids = [encode(api, text) for text in texts]
    expected = [api.complete(prompt=text, temperature=0)["choices"][0]["text"] for text in texts]
    assert expected[0] != expected[1]
    assert api.complete(prompt=ids[0], temperature=0)["choices"][0]["text"] == expected[0]
    for prompts in (texts, ids):
        reply = api.complete(prompt=prompts, n=2, temperature=0)
        assert [(c["index"], c["text"]) for c in reply["choices"]] == [(i, expected[i // 2]) for i in range(4)]
        assert reply["usage"]["prompt_tokens"] == len(ids[0]) + len(ids[1])
    chunks = api.stream(COMPLETIONS, prompt=texts, n=2, temperature=0)
    assert ["".join(deltas(chunks, index)) for index in range(4)] == [expected[index // 2] for index in range(4)]


def test_text_gets_the_start_token_and_ids_are_untouched(starts_with_bos):
    api = starts_with_bos
    bare = api.http.post("/tokenize", json={"prompt": "Hello there", "add_special_tokens": False}).json()["tokens"]
    assert encode(api, "Hello there") == [0, *bare]
    assert api.complete(prompt=bare)["usage"]["prompt_tokens"] == len(bare)
    choice = api.complete(prompt="Hello there", **HARNESS | {"max_tokens": 0})["choices"][0]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("Hello there", [0, 0, 5])


def test_echo_scores_the_prompt_and_the_new_token_even_if_it_ends_the_text(api):
    text = "Once upon a time 你好"
    choice = api.complete(prompt=text, logit_bias={END_IDS[0]: 100}, **HARNESS)["choices"][0]
    scores = choice["logprobs"]
    assert {len(column) for column in scores.values()} == {len(encode(api, text)) + 1}
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    assert (choice["text"], choice["finish_reason"], scores["tokens"][-1]) == (text, "stop", "<|im_end|>")
    assert scores["text_offset"][-1] == len(text)
    for token, offset in zip(scores["tokens"][:-1], scores["text_offset"], strict=False):
        assert token.startswith("bytes:") or text.startswith(token, offset)


def test_scores_are_the_raw_log_softmax_however_they_are_asked_for(api, tiny_text):
    ids = encode(api, LONG)
    assert len(ids) > 256  # more than one prefill chunk
    with torch.no_grad():
        raw = AutoModelForCausalLM.from_pretrained(tiny_text)(torch.tensor([ids])).logits[0].log_softmax(-1)
    expected = [*raw[range(len(ids) - 1), ids[1:]].tolist(), float(raw[-1].max())]
    replies = [api.complete(prompt=prompt, **HARNESS) for prompt in (ids, ids, [ids, ids[:9], ids[3:80]])]
    for scores in (reply["choices"][0]["logprobs"] for reply in replies):
        assert scores["token_logprobs"][1:] == pytest.approx(expected, abs=TOLERANCE)
        assert scores["token_logprobs"][-1] == max(scores["top_logprobs"][-1].values())
    skewed = api.complete(prompt=ids, **HARNESS | {"temperature": 2, "repetition_penalty": 2, "top_k": 3})
    assert skewed["choices"][0]["logprobs"]["token_logprobs"][1:-1] == pytest.approx(expected[:-1], abs=TOLERANCE)


def test_echo_with_no_new_tokens_gives_the_prompts_scores_only(api):
    for ids in ([9], [9, 10, 11]):
        reply = api.complete(prompt=ids, **HARNESS | {"max_tokens": 0})
        assert len(reply["choices"][0]["logprobs"]["tokens"]) == len(ids)
        assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (0, "length")


def test_a_streamed_echo_agrees_with_the_whole_one(api):
    fields = HARNESS | {"max_tokens": 6}
    whole, chunks = api.complete(**fields)["choices"][0], api.stream(COMPLETIONS, **fields)
    assert "".join(deltas(chunks)) == whole["text"]
    for name, column in whole["logprobs"].items():
        assert [x for chunk in chunks for x in (chunk["choices"][0]["logprobs"] or {}).get(name, [])] == column


@pytest.mark.parametrize("prompt", [[-1], [VOCABULARY], [[9], [10**30]], [], [[]], "", [9, "a"], [True], [1.5]])
def test_a_prompt_of_bad_ids_is_refused(api, prompt):
    assert error_of(api.post(COMPLETIONS, prompt=prompt, echo=True))["param"] == "prompt"


def test_completions_use_no_template_and_parse_special_tokens(scripted):
    scripted.complete(prompt="<|im_start|>Hello<|im_end|>")
    assert scripted.model.engine.jobs[0].prompt.token_ids == [1, *encode(scripted, "Hello"), 2]
    assert error_of(scripted.post(COMPLETIONS, suffix="the end"))["param"] == "suffix"


def test_the_tokenizer_routes_use_the_first_model_unless_told(api):
    text = "Hello , 你好<|im_end|>"
    assert api.http.post("/detokenize", json={"tokens": encode(api, text)}).json() == {"prompt": text}
    assert error_of(api.http.post("/detokenize", json={"tokens": [-1]}))["param"] == "tokens"
    info = {"eos_token": "<|im_end|>", "bos_token": "<|endoftext|>", "chat_template": tokenizers.CHATML}
    assert api.http.get("/tokenizer_info").json() == info
    assert api.http.get("/tokenizer_info?model=vision").json()["chat_template"] == tokenizers.WITH_IMAGES
    assert len(api.http.post("/tokenize", json={"prompt": "<global-img>", "model": "vision"}).json()["tokens"]) == 1
