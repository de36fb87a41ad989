"""The scheduler and the block pool, with no model."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from manymodal.backends.cache import NO_BLOCK, CacheLayout, CacheSpec, Window
from manymodal.core.prompt import MediaSpan, Prompt
from manymodal.engines.batched.block_pool import BlockPool
from manymodal.engines.batched.cache import PagedCache
from manymodal.engines.batched.proposers import NgramProposer
from manymodal.engines.batched.scheduler import Scheduler, StepLimits
from manymodal.engines.batched.sequence import Sequence
from manymodal.layers.model import LongRope

LIMITS = StepLimits(sequences=4, prefill_tokens=64, prefill_tokens_beside_streams=24)


def added(scheduler, tokens, media=(), **options):
    scheduler.add(sequence := Sequence(Prompt(tokens, media), **options))
    return sequence


def step(scheduler):
    chunks = scheduler.plan()
    for chunk in chunks:
        scheduler.commit(chunk)
        if chunk.reaches_end:
            chunk.sequence.tokens.append(7)
    return {chunk.sequence: chunk.end - chunk.start for chunk in chunks}


def prefilled(scheduler, tokens, media=(), **options):
    sequence = added(scheduler, tokens, media, **options)
    while sequence.computed < len(tokens):
        step(scheduler)
    scheduler.remove(sequence)
    return sequence


def test_a_long_prompt_goes_in_chunks_and_streams_advance_every_step():
    scheduler = Scheduler(PagedCache({None: 99}), LIMITS)
    stream = added(scheduler, [1] * 70)
    assert [step(scheduler) for _ in range(2)] == [{stream: 64}, {stream: 6}]
    long = added(scheduler, [2] * 60)
    assert [step(scheduler) for _ in range(3)] == [{stream: 1, long: size} for size in (24, 24, 12)]


def test_a_short_prompt_does_not_wait_behind_a_long_one():
    scheduler = Scheduler(PagedCache({None: 99}), LIMITS)
    long, short = added(scheduler, [1] * 900), added(scheduler, [2] * 10)
    assert step(scheduler) == {short: 10, long: 54}


def test_equal_prompts_that_arrive_together_are_computed_once():
    scheduler = Scheduler(PagedCache({None: 99}), LIMITS)
    twins = [added(scheduler, [1] * 100) for _ in range(3)]
    for _ in range(4):
        step(scheduler)
    assert [sequence.cached_tokens for sequence in twins] == [0, 96, 96]


def test_the_prefix_cache_tells_pictures_apart():
    scheduler = Scheduler(PagedCache({None: 99}), LIMITS, encoded_media={b"a", b"b"})
    cached = [
        prefilled(scheduler, [1] * 70, [MediaSpan(20, 30, key, None)]).cached_tokens for key in (b"a", b"b", b"a")
    ]
    assert cached == [0, 16, 64]


def test_prefill_waits_at_media_that_is_not_encoded_yet():
    scheduler = Scheduler(PagedCache({None: 99}), LIMITS, encoded := {b"known"})
    sequence = added(scheduler, [1] * 40, [MediaSpan(2, 8, b"known", None), new := MediaSpan(22, 8, b"new", None)])
    assert [step(scheduler) for _ in range(2)] == [{sequence: 22}, {}]
    assert scheduler.awaited_media(sequence) == new
    encoded.add(b"new")
    assert step(scheduler) == {sequence: 18}


def test_choices_that_waited_together_for_a_picture_compute_it_once():
    scheduler = Scheduler(PagedCache({None: 99}), LIMITS, encoded := set())
    twins = [added(scheduler, [1] * 100, [MediaSpan(5, 80, b"a", None)]) for _ in range(3)]
    step(scheduler)
    encoded.add(b"a")
    for _ in range(4):
        step(scheduler)
    assert [sequence.cached_tokens for sequence in twins] == [0, 91, 91]


def test_a_bidirectional_span_is_run_whole_however_busy_the_steps_are():
    limits, spans = replace(LIMITS, bidirectional_span=90), [MediaSpan(at, 90, b"a", None, True) for at in (5, 95)]
    blocks = CacheLayout([CacheSpec(1, 1, Window(20))], torch.int8, 90).divide(0, 512, 4)
    scheduler, sizes = Scheduler(PagedCache(blocks), limits, {b"a"}), []
    sequence = added(scheduler, [1] * 200, spans)
    for token in range(10, 20):
        added(scheduler, [token] * 8)
        sizes.append(step(scheduler).get(sequence))
        for other in scheduler.running[1:]:
            scheduler.remove(other)
    assert sizes[:4] == [5, 90, 90, 15]


def test_a_prompt_that_needs_scores_skips_the_cache():
    scheduler = Scheduler(PagedCache({None: 99}), LIMITS)
    prefilled(scheduler, [1] * 50)
    assert prefilled(scheduler, [1] * 50, score_prompt=True).cached_tokens == 0


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    scheduler = Scheduler(PagedCache({None: 6}), LIMITS)
    for token in (1, 2, 1, 3):
        prefilled(scheduler, [token] * 33)
    assert [prefilled(scheduler, [token] * 33).cached_tokens for token in (1, 2)] == [32, 16]


def test_blocks_are_reused_before_new_memory_is_touched():
    pool = BlockPool(1000)
    for _ in range(5):
        pool.release(blocks := [pool.allocate() for _ in range(3)])
        assert max(blocks) == 2


def held(sequence, window):
    return sum(block != NO_BLOCK for block in sequence.block_tables[window])


def test_a_windowed_layer_keeps_only_its_windows_blocks():
    sliding, chunked = Window(32), Window(64, chunked=True)
    scheduler = Scheduler(PagedCache({None: 99, sliding: 99, chunked: 99}), LIMITS)
    sequence = added(scheduler, [1] * 500)
    while sequence.computed < 600:
        step(scheduler)
        assert held(sequence, sliding) <= 3 and held(sequence, chunked) <= 4
    assert scheduler.cache.used == 38 + 3 + 2


def test_a_prefix_is_reused_where_its_window_is_still_cached():
    scheduler, document = Scheduler(PagedCache({None: 999, Window(32): 16}), LIMITS), list(range(800))
    prefilled(scheduler, document)
    prefilled(scheduler, [3] * 800)  # all that this leaves behind goes before the ends of prompts
    assert prefilled(scheduler, [*document[:790], *[9] * 20]).cached_tokens == 784
    assert prefilled(scheduler, [*document[:400], *[9] * 20]).cached_tokens == 0
    assert prefilled(scheduler, [*document[:400], *[8] * 20]).cached_tokens == 400


def test_a_model_with_only_windows_reuses_a_prefix_whose_start_is_gone():
    scheduler = Scheduler(PagedCache({Window(32): 8}), LIMITS)
    prefilled(scheduler, list(range(800)))
    assert prefilled(scheduler, list(range(900))).cached_tokens == 800


@pytest.mark.parametrize("recomputes", [False, True])
def test_long_rope_never_shares_blocks_with_short(recomputes):
    scheduler, long_rope = (
        Scheduler(PagedCache({None: 99}), replace(LIMITS, rows_with_drafts=9)),
        LongRope(40, recomputes),
    )
    sequence = added(scheduler, [*range(1, 11), *range(1, 11), *range(1, 11), *range(1, 7)], long_rope=long_rope)
    step(scheduler)
    sequence.proposer = NgramProposer(99, least_chance=0)
    (chunk,) = scheduler.plan()
    assert chunk.end + len(chunk.draft) == (40 if recomputes else 45)
    sequence.tokens += [7] * (len(chunk.draft) + 1)
    scheduler.commit(chunk._replace(end=len(sequence.tokens) - 1))
    assert (sequence.computed, sequence.rope_stretch) == ((0, 2) if recomputes else (45, 1))
    scheduler.remove(sequence)
    assert [prefilled(scheduler, sequence.tokens[:size], long_rope=long_rope).cached_tokens for size in (41, 40)] == [
        0,
        32,
    ]


def test_prompts_that_want_scores_share_a_budget_of_logit_rows():
    scheduler = Scheduler(PagedCache({None: 99}), replace(LIMITS, scored_tokens=10))
    first, second, plain = (added(scheduler, [token] * 16, score_prompt=token < 3) for token in (1, 2, 3))
    assert step(scheduler) == {first: 10, plain: 16}
    assert second.computed == 0


@given(st.integers(1, 400), st.integers(1, 5000), st.integers(1, 64), st.integers(0, 10**6), st.booleans())
def test_the_pools_fit_their_bytes_and_hold_one_context(window, context, sequences, extra, has_full_layers):
    specs = (
        [CacheSpec(2, 8, Window(window))] * 5 + [CacheSpec(1, 4)] * has_full_layers + [CacheSpec(9, 9, shared_with=0)]
    )
    layout = CacheLayout(specs, torch.float32)
    size = layout.bytes_for(context) + extra
    assert (
        layout.longest_context(size, context)
        == context
        > layout.longest_context(layout.bytes_for(context) - 1, context)
    )
    blocks = layout.divide(size, context, sequences)
    assert (
        0 <= size - sum(layout.block_bytes[key] * count for key, count in blocks.items()) < layout.block_bytes.total()
    )
    assert prefilled(Scheduler(PagedCache(blocks), LIMITS), [1] * context).tokens[-1] == 7


requests = st.tuples(st.integers(0, 2), st.integers(1, 70), st.integers(1, 26), st.integers(0, 30))


@given(st.lists(requests, min_size=1, max_size=12), st.integers(6, 12))
def test_every_sequence_finishes_reading_only_its_own_tokens(requests, blocks):
    scheduler = Scheduler(PagedCache({None: blocks}), LIMITS)
    cache, final_length = {}, {}
    for now in range(2000):
        for topic, length, new_tokens, arrival in requests:
            if arrival == now:
                final_length[added(scheduler, [topic] * length)] = length + new_tokens
        chunks = scheduler.plan()
        assert bool(chunks) == bool(final_length)
        for sequence, start, end, _ in chunks:
            cache |= {
                (sequence.block_tables[None][p // 16], p % 16): tuple(sequence.tokens[: p + 1])
                for p in range(start, end)
            }
        for chunk in chunks:
            sequence = chunk.sequence
            for p in range(chunk.end):
                assert cache[sequence.block_tables[None][p // 16], p % 16] == tuple(sequence.tokens[: p + 1])
            scheduler.commit(chunk)
            if chunk.reaches_end:
                sequence.tokens.append(len(sequence.tokens))
            if len(sequence.tokens) == final_length[sequence]:
                scheduler.remove(sequence)
                del final_length[sequence]
        if now > 30 and not final_length:
            break
    assert not final_length
    assert scheduler.cache.used == 0
