"""Sampling."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import miniatures
from tests.support.http import content, deltas, serving, user
from tests.support.running import load


def picks(api, **fields):
    """Each token's bytes, and its rank among the model's raw top twenty, or None."""
    reply = api.chat(**{"max_tokens": 24, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, **fields})
    entries = reply["choices"][0]["logprobs"]["content"]
    tops = [[other["logprob"] for other in entry["top_logprobs"]] for entry in entries]
    ranks = [top.index(e["logprob"]) if e["logprob"] in top else None for e, top in zip(entries, tops, strict=True)]
    return [bytes(entry["bytes"]) for entry in entries], ranks


@pytest.fixture(scope="module", params=["batched", "reference"])
def opinionated(request, tmp_path_factory):
    defaults = {"do_sample": True, "temperature": 1.5, "top_k": 2, "repetition_penalty": 3.0, "max_new_tokens": 7}
    folder = miniatures.text_model(tmp_path_factory.mktemp("opinionated"), **defaults)
    with serving(load(folder, engine=request.param)) as api:
        yield api


def test_defaults_come_from_the_checkpoint(opinionated):
    assert picks(opinionated, seed=1) == picks(opinionated, seed=1, temperature=1.5, top_k=2, repetition_penalty=3)
    assert set(picks(opinionated, seed=1, repetition_penalty=1)[1]) == {0, 1}
    assert opinionated.chat(max_tokens=None, ignore_eos=True)["usage"]["completion_tokens"] == 7


def test_a_checkpoint_that_does_not_sample_is_greedy_until_asked(tmp_path):
    with serving(load(miniatures.text_model(tmp_path, do_sample=False))) as api:
        assert set(picks(api)[1]) == {0}
        assert set(picks(api, temperature=1, seed=1)[1]) != {0}


def test_neutral_values_switch_the_checkpoints_defaults_off(opinionated):
    assert set(picks(opinionated, temperature=0, repetition_penalty=1.0)[1]) == {0}
    for top_k in (0, -1):
        assert None in picks(opinionated, top_k=top_k, repetition_penalty=1.0, seed=1)[1]


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-40}])
def test_each_filter_at_its_tightest_is_greedy(api, fields):
    assert picks(api, **fields) == picks(api, temperature=0)


def test_logit_bias_forces_and_bans_but_leaves_scores_raw(api):
    (favourite,) = api.model.family.tokenizer.encode("Hello")
    tokens, ranks = picks(api, logit_bias={favourite: 100})
    assert set(tokens) == {b"Hello"}
    assert set(ranks) != {0}
    assert b"Hello" not in picks(api, logit_bias={favourite: -100})[0]


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_each_penalty_reduces_repeats(api, penalty):
    plain, penalised = (picks(api, temperature=0, max_tokens=80, **fields)[0] for fields in ({}, {penalty: 2}))
    assert len(set(penalised)) > len(set(plain))


def test_a_seed_repeats_amid_other_traffic_and_no_seed_does_not(api):
    first = picks(api, seed=7)[0]
    with ThreadPoolExecutor(8) as pool:
        others = [pool.submit(api.chat, messages=[user("word " * size)], max_tokens=30) for size in range(1, 7)]
        assert picks(api, seed=7)[0] == first
        assert all(other.result()["choices"] for other in others)
    assert picks(api, seed=8)[0] != first
    assert picks(api)[0] != picks(api)[0]


def test_n_choices_differ_repeat_and_appear_in_order(api):
    fields = {"n": 3, "seed": 5, "ignore_eos": True, "max_tokens": 12}
    reply, chunks = api.chat(**fields), api.stream(**fields)
    texts = [content(reply, index) for index in range(3)]
    assert len(set(texts)) == 3
    assert ["".join(deltas(chunks, index)) for index in range(3)] == texts
    assert list(dict.fromkeys(chunk["choices"][0]["index"] for chunk in chunks)) == [0, 1, 2]
    assert reply["usage"]["prompt_tokens"] == api.chat()["usage"]["prompt_tokens"]
    assert reply["usage"]["completion_tokens"] == 36
