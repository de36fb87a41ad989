"""Drafts save steps and change nothing else."""

import random
from dataclasses import replace

import pytest

from manymodal.core.errors import GenerationFailed
from manymodal.core.request import RawPrompt
from manymodal.engines.batched.proposers import NgramProposer
from tests.models.test_conformance import asking
from tests.support.http import serving
from tests.support.outside import unavailable
from tests.support.running import alone, greedy, is_idle, load, together, tokens_and_scores
from tests.support.tiers import EACH_FAMILY


def steps_and_waste(prompt, reply):
    """The steps that `reply` takes, and the drafted tokens that were wrong."""
    tokens, whole = list(prompt), [*prompt, *reply]
    proposer, steps, wasted = NgramProposer(len(whole), 0.4), 0, 0
    while len(tokens) < len(whole):
        draft = list(proposer.propose(tokens, 7))
        assert len(tokens) + len(draft) < len(whole)
        while draft and draft[0] == whole[len(tokens)]:
            tokens.append(draft.pop(0))
        tokens.append(whole[len(tokens)])
        steps, wasted = steps + 1, wasted + len(draft)
    return steps, wasted


def test_an_edited_copy_takes_a_third_of_the_steps():
    original = random.Random(0).choices(range(54_000, 58_000), k=400)  # some are surrogates as characters
    edited = [7 if index % 50 == 49 else token for index, token in enumerate(original)]
    assert steps_and_waste(original, edited)[0] < 400 / 3


def test_it_backs_off_where_repeats_mislead_and_comes_back():
    noise = random.Random(0).choices(range(4), k=2000)
    steps, wasted = steps_and_waste([0], noise)
    assert wasted < 0.2 * steps
    fresh = list(range(10, 410))
    assert steps_and_waste([0], noise + fresh + fresh)[0] < steps + 400 + 100


def counting_drafts(model):
    """A list that grows with each drafted token that was right."""
    runner, right = model.engine.runner, []
    if "native" not in model.engine.description:
        unavailable("only the native kernels promise identical bits")
    pick = runner.pick_after_draft
    runner.pick_after_draft = lambda *given: right.append(1) or pick(*given)
    return right


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1.0, "top_p": 0.9},
        {"temperature": 0.7, "frequency_penalty": 0.02, "repetition_penalty": 1.1},
    ],
    ids=str,
)
def test_tokens_and_scores_are_the_same_bits_as_without(tiny_text, settings, sampling):
    guessing = load(tiny_text, kv_cache_memory_bytes="48KiB", **settings)
    plodding = load(tiny_text, speculation=False, **settings)
    right, never = counting_drafts(guessing), counting_drafts(plodding)
    jobs = [greedy(plodding, RawPrompt([20, 21, 20, 20] * size), max_tokens=90 + size) for size in (1, 4, 7)]
    jobs = [(prompt, replace(given, logit_bias={20: 30, 21: 26}, **sampling)) for prompt, given in jobs]
    expected = [tokens_and_scores(alone(plodding, job)) for job in jobs]
    assert [tokens_and_scores(alone(guessing, job)) for job in jobs] == expected
    assert [tokens_and_scores(outputs) for outputs in together(guessing, jobs)] == expected
    assert right and not never
    assert is_idle(guessing.engine)


@pytest.mark.parametrize("model_type", EACH_FAMILY)
def test_every_family_gives_the_same_constrained_reply(miniature, model_type):
    guessing, plodding = load(miniature(model_type)), load(miniature(model_type), "plodding", speculation=False)
    right = counting_drafts(guessing)
    is_recurrent = any(spec.state_size for spec in guessing.engine.runner.model.cache_specs)
    schema = {"enum": [["Hello there, friend."] * 8]}
    with serving(guessing, plodding) as api:
        fields = asking(guessing, "Hello") | {"max_tokens": 150}
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "echoes", "schema": schema}}
        ours, expected = (api.chat(**fields, model=name) for name in ("tiny", "plodding"))
    assert (ours["choices"], ours["usage"]) == (expected["choices"], expected["usage"])
    assert bool(right) != is_recurrent


def test_a_stop_token_inside_a_draft_ends_the_reply(tiny_text):
    model = load(tiny_text)
    prompt, sampling = greedy(model, RawPrompt([20] * 40), max_tokens=30)
    outputs = alone(model, (prompt, replace(sampling, logit_bias={20: 100}, stop_token_ids=frozenset([20]))))
    assert [(output.token_id, output.finish_reason) for output in outputs] == [(20, "stop")]
    assert is_idle(model.engine)


def test_a_failure_after_a_draft_spares_the_neighbour(tiny_text):
    model = load(tiny_text)
    counting_drafts(model)
    model.engine.runner.pick_after_draft = lambda *given: 1 / 0
    prompt, sampling = greedy(model, RawPrompt([20] * 40), max_tokens=30)
    repeating = (prompt, replace(sampling, logit_bias={20: 100}))
    varied = (prompt, replace(sampling, logit_bias={20: -100}, frequency_penalty=100))
    failed, spared = together(model, [repeating, varied], return_exceptions=True)
    assert isinstance(failed, GenerationFailed)
    assert len(spared) == 30
    assert is_idle(model.engine)
