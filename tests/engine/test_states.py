"""Recurrent states: where snapshots are taken, how many states there are, and that no reply depends on either."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from manymodal.backends.cache import CacheLayout, CacheSpec
from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.errors import GenerationFailed, LoadError
from manymodal.core.prompt import MediaSpan
from manymodal.core.request import RawPrompt
from manymodal.engines.batched.cache import PagedCache
from manymodal.engines.batched.scheduler import Scheduler
from manymodal.loading import footprint
from tests.engine.test_run_ahead import jobs_of, running_ahead
from tests.engine.test_scheduler import LIMITS, added, prefilled, step
from tests.support.running import alone, greedy, is_idle, load, together, tokens_and_scores

SYSTEM = list(range(100, 250))


def recurrent(states=20):
    return Scheduler(PagedCache({None: 999}, states), LIMITS, {b"a"})


def replied(scheduler, prompt, count):
    sequence = added(scheduler, prompt)
    while len(sequence.tokens) < len(prompt) + count:
        step(scheduler)
    scheduler.remove(sequence)
    return sequence.tokens


def test_a_follow_up_starts_near_the_end_of_the_reply():
    scheduler = recurrent()
    assert prefilled(scheduler, [*replied(scheduler, SYSTEM, 300), 1, 2, 3]).cached_tokens == 448


@pytest.mark.parametrize("length", range(96, 112))
def test_one_whose_template_rewrites_the_opening_of_the_reply_starts_just_before_that(length):
    scheduler = recurrent(states=4)  # which a long reply's snapshots must not use up
    replied(scheduler, [*SYSTEM[:length], 1, 2, 3, 4], 300)
    assert length - 20 < prefilled(scheduler, [*SYSTEM[:length], *[9] * 40]).cached_tokens <= length


@pytest.mark.parametrize("length", [16, 17, 23, 24])
def test_a_prompt_of_one_block_is_enough_to_start_from(length):
    scheduler = recurrent(states=4)
    replied(scheduler, SYSTEM[:length], 40)
    assert prefilled(scheduler, [*SYSTEM[:length], *[9] * 40]).cached_tokens == 16


def test_another_question_about_a_picture_starts_in_its_last_block():
    scheduler, picture = recurrent(states=5), [MediaSpan(4, 146, b"a", None)]
    cached = [prefilled(scheduler, [*SYSTEM, *[token] * 500], picture).cached_tokens for token in (1, 2, 3)]
    assert cached == [0, 144, 144]


def test_a_system_prompt_gets_a_snapshot_once_two_have_shared_it():
    scheduler = recurrent()
    cached = [prefilled(scheduler, [*SYSTEM[:120], *[token] * 70]).cached_tokens for token in (1, 2, 3)]
    assert cached == [0, 64, 112]


@pytest.mark.parametrize(("tokens", "shared"), [((1, 2, 3), 144), ((1, 1, 1), 208)])
def test_prompts_that_arrive_together_compute_what_they_share_once(tokens, shared):
    scheduler = recurrent()
    sequences = [added(scheduler, [*SYSTEM, *[token] * 70]) for token in tokens]
    while any(sequence.pending > 1 for sequence in sequences):
        step(scheduler)
    assert [sequence.cached_tokens for sequence in sequences] == [0, shared, shared]


@given(st.integers(0, 50), st.integers(1, 9000), st.integers(1, 5000), st.integers(1, 64), st.integers(0, 10**7))
def test_states_and_blocks_fit_their_bytes_and_hold_one_context(head_size, state_size, context, sequences, extra):
    layout = CacheLayout([CacheSpec(1, head_size), CacheSpec(state_size=state_size)], torch.float32)
    size = layout.bytes_for(context) + extra
    states, blocks = layout.states_in(size, context, sequences), layout.divide(size, context, sequences)[None]
    assert 4 * (states * state_size + blocks * 16 * 2 * head_size) <= size
    assert states >= 2 and blocks * 16 >= context


def test_a_model_with_a_vast_context_and_large_states_can_still_batch():
    layout = CacheLayout([CacheSpec(4, 256)] * 8 + [CacheSpec(state_size=550_000)] * 24, torch.bfloat16)
    entry, weights = ModelEntry(model="large"), footprint.WeightBytes(8 << 30, [])
    settings = Settings(models=[entry], memory_budget="20GiB")
    need = footprint.measure(weights, layout, 2**18, entry, settings, torch.device("cpu"), "batched")
    assert need.total <= 20 << 30
    assert layout.states_in(need.cache, 2**18, 64) >= 48


def test_the_context_gives_way_to_states_and_too_little_room_is_refused(miniature):
    folder = miniature("qwen3_next")
    roomy = load(folder).engine
    decoder, context = roomy.runner.model, roomy.context_length
    layout = CacheLayout(decoder.cache_specs, decoder.backend.dtype)
    with pytest.raises(LoadError, match=r"recurrent states.*--kv-cache-memory-bytes"):
        load(folder, kv_cache_memory_bytes=layout.state_bytes)
    asked = load(folder, kv_cache_memory_bytes=(size := layout.bytes_for(context)), max_model_len=context).engine
    chosen = load(folder, kv_cache_memory_bytes=size).engine
    assert (asked.context_length, asked.scheduler.max_sequences) == (context, 1)
    assert chosen.context_length < context and chosen.scheduler.max_sequences > 1


def test_a_crowd_that_is_preempted_and_run_ahead_gives_the_same_bits(miniature):
    plodding = load(folder := miniature("qwen3_next"))
    ahead, sizes = running_ahead(folder)
    ahead.engine._blocks = {None: 12}
    ahead.engine._reset()
    prompts = [[9] * 40 + list(range(10, 10 + size)) for size in range(1, 40, 6)]
    jobs = jobs_of(plodding, prompts, temperature=1.0, stop_token_ids=frozenset(range(30, 34)))
    expected = [tokens_and_scores(alone(plodding, job)) for job in jobs]
    assert list(map(tokens_and_scores, together(ahead, jobs))) == expected
    assert max(sizes) > 1 and ahead.engine.scheduler.preemptions
    assert is_idle(ahead.engine)


def test_a_step_that_fails_after_writing_its_states_spares_the_neighbours(miniature):
    model = load(miniature("qwen3_next"))
    jobs = [greedy(model, RawPrompt(prompt), 30) for prompt in ([7] * 100, [8, 9], [10, 11, 12])]
    expected = [tokens_and_scores(alone(model, job)) for job in jobs[1:]]
    decoder = model.engine.runner.model
    forward = decoder.forward
    decoder.forward = lambda step: (forward(step), 1 / int(step.lengths.max() <= 110))[0]
    failed, *spared = together(model, jobs, return_exceptions=True)
    assert isinstance(failed, GenerationFailed)
    assert list(map(tokens_and_scores, spared)) == expected


def test_a_follow_up_from_a_snapshot_gives_the_same_bits_as_from_the_start(miniature):
    model = load(miniature("qwen3_next"))
    reply = tokens_and_scores(alone(model, greedy(model, RawPrompt(SYSTEM), 40)))[0]
    for tokens, cached in (([*SYSTEM, *reply, 5, 6], 176), ([*SYSTEM[:-4], *[5] * 9], 128)):
        prompt, sampling = greedy(model, RawPrompt(tokens))
        warm, cold = (alone(model, (prompt, replace(sampling, cache_salt=salt))) for salt in (b"", bytes(cached)))
        assert (warm[0].cached_tokens, cold[0].cached_tokens) == (cached, 0)
        assert tokens_and_scores(warm) == tokens_and_scores(cold)
