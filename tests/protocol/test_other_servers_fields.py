"""What front ends that were written for other servers send."""

import pytest

from tests.support import miniatures, tokenizers
from tests.support.http import CHAT, COMPLETIONS, content, deltas, error_of, serving
from tests.support.miniatures import CONTEXT
from tests.support.scripting import last_job, say

SWITCHED_OFF = {
    **dict.fromkeys(("typical_p", "tfs_z", "tfs", "repeat_penalty", "length_penalty", "num_beams"), 1.0),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "top_a", "n_probs"), 0),
    **{"mirostat_tau": 5, "dry_base": 1.75, "repeat_last_n": 64, "top_n_sigma": -1, "cache_prompt": True},
    **{"logit_bias": [], "grammar": "", "json_schema": {}, "bad_words": [], "allowed_token_ids": [], "min_tokens": 0},
    **{
        "verbosity": "low",
        "service_tier": "flex",
        "prediction": {"type": "content", "content": "Hi"},
        "do_sample": True,
    },
}


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_hints_and_samplers_that_are_switched_off_change_nothing(scripted, route):
    for fields in ({}, SWITCHED_OFF):
        assert scripted.post(route, seed=1, **fields).is_success
    plain, hinted = scripted.model.engine.jobs
    assert (plain.prompt, plain.sampling) == (hinted.prompt, hinted.sampling)


def test_samplers_that_we_lack_are_refused_by_name(scripted):
    for fields in (
        {"xtc_probability": 0.5},
        {"dry_multiplier": 0.8},
        {"top_n_sigma": 1},
        {"logprob_token_ids": [9]},
        {"moderation": {}},
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
    ):
        assert error_of(scripted.post(**fields))["param"] == next(iter(fields))


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_minus_one_means_no_limit_and_no_seed(scripted, route):
    for name in ("max_tokens", "max_completion_tokens", "n_predict"):
        assert scripted.post(route, **{"max_tokens": None, name: -1, "seed": -1}).is_success
        assert last_job(scripted).sampling.max_tokens == CONTEXT - len(last_job(scripted).prompt.token_ids)
    assert len({job.sampling.seed for job in scripted.model.engine.jobs}) == 3


def test_other_spellings_are_honoured_and_ours_wins(scripted):
    scripted.chat(max_tokens=None, n_predict=2, repeat_penalty=1.1, logit_bias=[[9, 1.5], [8, False]])
    sampling = last_job(scripted).sampling
    assert (sampling.max_tokens, sampling.repetition_penalty, sampling.logit_bias) == (2, 1.1, {9: 1.5, 8: -100})
    scripted.chat(max_tokens=3, max_new_tokens=2)
    assert last_job(scripted).sampling.max_tokens == 3
    scripted.http.post("/v1/responses", json={"input": "Hi", "max_tokens": 2})
    assert last_job(scripted).sampling.max_tokens == 2


@pytest.mark.parametrize("route", [CHAT, "/v1/messages"])
def test_transformers_names_and_either_name_for_stops_are_honoured(scripted, route):
    def send(**fields):
        return scripted.http.post(route, json=scripted.body(CHAT, fields))

    for stops in ({"stop": ["x"]}, {"stop_sequences": ["x"]}, {"stop": ["x"], "stop_sequences": ["x"]}):
        assert send(do_sample=False, temperature=0.7, min_new_tokens=2, **stops).is_success
        sampling = last_job(scripted).sampling
        assert (sampling.temperature, sampling.min_tokens, sampling.stop) == (0, 2, ("x",))
    assert send(stop=["x"], stop_sequences=["y"]).status_code == 400


def test_reasoning_can_be_left_out(scripted_model, tmp_path):
    tokenizer = tokenizers.byte_level(specials=["<think>", "</think>"])
    with serving(scripted_model(miniatures.text_model(tmp_path, tokenizer=tokenizer))) as api:
        say(api, "<think>777</think>Hello")
        assert api.chat(max_tokens=20)["choices"][0]["message"]["reasoning_content"] == "777"
        whole, chunks = (send(max_tokens=20, include_reasoning=False) for send in (api.chat, api.stream))
        assert content(whole) == "".join(deltas(chunks)) == "Hello"
        assert "reasoning_content" not in str([whole, chunks])
