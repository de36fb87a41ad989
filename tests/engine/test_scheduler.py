"""The scheduler and the block pool, with no model."""

from hypothesis import given
from hypothesis import strategies as st

from manymodal.core.prompt import MediaSpan, Prompt
from manymodal.engines.batched.cache import BlockPool
from manymodal.engines.batched.scheduler import Scheduler, StepLimits
from manymodal.engines.batched.sequence import Sequence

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
    scheduler = Scheduler(BlockPool(99), LIMITS)
    stream = added(scheduler, [1] * 70)
    assert [step(scheduler) for _ in range(2)] == [{stream: 64}, {stream: 6}]
    long = added(scheduler, [2] * 60)
    assert [step(scheduler) for _ in range(3)] == [{stream: 1, long: size} for size in (24, 24, 12)]


def test_a_short_prompt_does_not_wait_behind_a_long_one():
    scheduler = Scheduler(BlockPool(99), LIMITS)
    long, short = added(scheduler, [1] * 900), added(scheduler, [2] * 10)
    assert step(scheduler) == {short: 10, long: 54}


def test_equal_prompts_that_arrive_together_are_computed_once():
    scheduler = Scheduler(BlockPool(99), LIMITS)
    twins = [added(scheduler, [1] * 100) for _ in range(3)]
    for _ in range(4):
        step(scheduler)
    assert [sequence.cached_tokens for sequence in twins] == [0, 96, 96]


def test_the_prefix_cache_tells_pictures_apart():
    scheduler = Scheduler(BlockPool(99), LIMITS, encoded_media={b"a", b"b"})
    cached = [
        prefilled(scheduler, [1] * 70, [MediaSpan(20, 30, key, None)]).cached_tokens for key in (b"a", b"b", b"a")
    ]
    assert cached == [0, 16, 64]


def test_prefill_waits_at_media_that_is_not_encoded_yet():
    scheduler = Scheduler(BlockPool(99), LIMITS, encoded := {b"known"})
    sequence = added(scheduler, [1] * 40, [MediaSpan(2, 8, b"known", None), new := MediaSpan(22, 8, b"new", None)])
    assert [step(scheduler) for _ in range(2)] == [{sequence: 22}, {}]
    assert scheduler.awaited_media(sequence) == new
    encoded.add(b"new")
    assert step(scheduler) == {sequence: 18}


def test_a_prompt_that_needs_scores_skips_the_cache():
    scheduler = Scheduler(BlockPool(99), LIMITS)
    prefilled(scheduler, [1] * 50)
    assert prefilled(scheduler, [1] * 50, score_prompt=True).cached_tokens == 0


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    scheduler = Scheduler(BlockPool(6), LIMITS)
    for token in (1, 2, 1, 3):
        prefilled(scheduler, [token] * 33)
    assert [prefilled(scheduler, [token] * 33).cached_tokens for token in (1, 2)] == [32, 16]


def test_blocks_are_reused_before_new_memory_is_touched():
    pool = BlockPool(1000)
    for _ in range(5):
        pool.release(blocks := [pool.allocate() for _ in range(3)])
        assert max(blocks) == 2


requests = st.tuples(st.integers(0, 2), st.integers(1, 70), st.integers(1, 26), st.integers(0, 30))


@given(st.lists(requests, min_size=1, max_size=12), st.integers(6, 12))
def test_every_sequence_finishes_reading_only_its_own_tokens(requests, blocks):
    scheduler = Scheduler(BlockPool(blocks), LIMITS)
    cache, final_length = {}, {}
    for now in range(2000):
        for topic, length, new_tokens, arrival in requests:
            if arrival == now:
                final_length[added(scheduler, [topic] * length)] = length + new_tokens
        chunks = scheduler.plan()
        assert bool(chunks) == bool(final_length)
        for sequence, start, end, _ in chunks:
            cache |= {(sequence.blocks[p // 16], p % 16): tuple(sequence.tokens[: p + 1]) for p in range(start, end)}
        for chunk in chunks:
            sequence = chunk.sequence
            for p in range(chunk.end):
                assert cache[sequence.blocks[p // 16], p % 16] == tuple(sequence.tokens[: p + 1])
            scheduler.commit(chunk)
            if chunk.reaches_end:
                sequence.tokens.append(len(sequence.tokens))
            if len(sequence.tokens) == final_length[sequence]:
                scheduler.remove(sequence)
                del final_length[sequence]
        if now > 30 and not final_length:
            break
    assert not final_length
    assert scheduler.pool.available == blocks
