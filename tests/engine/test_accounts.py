"""Whatever happens, in whatever order, the scheduler's and the cache's accounts balance."""

from collections import Counter
from itertools import product, takewhile

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from manymodal.backends.cache import NO_BLOCK, NO_STATE, CacheLayout, CacheSpec, Window, blocks_for, first_visible
from manymodal.core.prompt import MediaSpan, Prompt
from manymodal.engines.batched.cache import PagedCache
from manymodal.engines.batched.proposers import NgramProposer
from manymodal.engines.batched.scheduler import Scheduler, StepLimits
from manymodal.engines.batched.sequence import Sequence

SPAN = 45
LIMITS = StepLimits(4, prefill_tokens=40, prefill_tokens_beside_streams=20, rows_with_drafts=9, bidirectional_span=SPAN)
CONTEXT = 96
PICTURES = [b"a", b"b"]
GROUPS = [[], [None], [None, Window(20)], [Window(7)], [None, Window(32, chunked=True), Window(16)]]


def meaning(sequence, position, draft=()):
    """All that a position's keys and values depend on."""
    tokens = (*sequence.tokens, *draft)[: position + 1]
    return sequence.adapter_id, tokens, tuple(span.key for span in sequence.media_in(0, position + 1))


def slot(sequence, window, position):
    block = sequence.block_tables[window][position // 16]
    assert block != NO_BLOCK
    return window, block, position % 16


class Accounts(RuleBasedStateMachine):
    @initialize(windows=st.sampled_from(GROUPS), extra_blocks=st.integers(0, 10), states=st.sampled_from([0, 2, 5, 20]))
    def start(self, windows, extra_blocks, states):
        self.encoded, self.live, self.memory = set(), [], {}
        layout = CacheLayout([CacheSpec(1, 1, window) for window in windows], torch.int8, SPAN)
        size = layout.bytes_for(CONTEXT) + extra_blocks * layout.block_bytes.total()
        self.cache = PagedCache(layout.divide(size, CONTEXT, LIMITS.sequences), states)
        self.scheduler = Scheduler(self.cache, LIMITS, self.encoded)

    @rule(
        runs=st.lists(st.sampled_from([1, 2]), min_size=1, max_size=6),
        picture=st.sampled_from([None, *PICTURES]),
        adapter=st.sampled_from([0, 0, 1]),
    )
    def add(self, runs, picture, adapter):
        tokens = [token for token in runs for _ in range(13)]
        media = [MediaSpan(4, 8, picture, None)] if picture else []
        if picture == b"b" and len(tokens) >= 20 + SPAN:
            media = [MediaSpan(20, SPAN, picture, None, bidirectional=True)]
        proposer = NgramProposer(CONTEXT, least_chance=0)
        self.live.append(
            Sequence(Prompt(tokens, media), proposer=proposer, adapter_id=adapter, adapter_key=bytes(adapter))
        )
        self.scheduler.add(self.live[-1])

    @rule(picture=st.sampled_from(PICTURES))
    def encode(self, picture):
        self.encoded.add(picture)

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        self.scheduler.remove(self.live.pop(index % len(self.live)))

    @rule(steps=st.integers(1, 20), fails=st.booleans(), ahead=st.booleans())
    def step(self, steps, fails, ahead=False):
        for _ in range(steps):
            chunks = self.scheduler.plan()
            assert chunks or not self.live or any(map(self.scheduler.awaited_media, self.scheduler.running))
            assert sum(chunk.rows for chunk in chunks) <= LIMITS.rows
            if ahead and len(chunks) == len(self.scheduler.running) and all(c.reaches_end for c in chunks):
                self.scheduler.plan_ahead([c for c in chunks if not c.draft and c.end + 1 < CONTEXT])
            if self.cache.states:
                self.run_recurrent_layers(chunks)
            for chunk in chunks:
                sequence = chunk.sequence
                assert not any(span.bidirectional and span.start < chunk.end < span.end for span in sequence.media)
                for window, position in product(self.cache.pools, range(chunk.start, chunk.start + chunk.rows)):
                    self.memory[slot(sequence, window, position)] = meaning(sequence, position, chunk.draft)
                if not fails:
                    accepted = len(list(takewhile(lambda token: token == 1, chunk.draft[:3])))
                    sequence.tokens += [1] * (accepted + chunk.reaches_end)
                    self.scheduler.commit(chunk._replace(end=chunk.end + accepted))
                if fails or len(sequence.tokens) == CONTEXT:
                    self.live.remove(sequence)
                    self.scheduler.remove(sequence)
                fails = False

    def run_recurrent_layers(self, chunks):
        read = [chunk.sequence.states.get(chunk.start, NO_STATE) for chunk in chunks]
        written = [chunk.sequence.states[chunk.end] for chunk in chunks]
        assert len(set(written) - set(read)) == len(chunks) and not any(chunk.draft for chunk in chunks)
        for (sequence, start, end, _), before, after in zip(chunks, read, written, strict=True):
            assert self.memory[before] == meaning(sequence, start - 1) if start else before == NO_STATE
            self.memory[after] = meaning(sequence, end - 1)

    @invariant()
    def every_sequence_is_in_one_queue(self):
        assert Counter([*self.scheduler.running, *self.scheduler.waiting]) == Counter(self.live)
        assert len(self.scheduler.running) <= LIMITS.sequences
        assert not any(any(sequence.block_tables.values()) for sequence in self.scheduler.waiting)

    @invariant()
    def every_block_and_state_is_in_one_place(self):
        holdings = {
            pool: [block for sequence in self.live for block in sequence.block_tables[window] if block != NO_BLOCK]
            for window, pool in self.cache.pools.items()
        }
        if self.cache.states:
            holdings[self.cache.states.pool] = [state for sequence in self.live for state in sequence.states.values()]
        for pool, held in holdings.items():
            assert pool._holders == Counter(held)
            kept = [*pool._idle, *pool._expendable]
            places = [*pool._holders, *kept, *pool._empty]
            assert sorted(places) == list(range(pool._never_used)) and pool._never_used <= pool.size
            assert pool._key_of == {block: key for key, block in pool._block_of.items()}
            assert set(kept) <= pool._key_of.keys() <= {*kept, *pool._holders}

    @invariant()
    def every_sequence_reads_its_own_past_and_holds_no_more(self):
        for sequence, window in product(self.live, self.cache.pools):
            first, table = first_visible(window, sequence.computed), sequence.block_tables[window]
            assert len(table) <= blocks_for(len(sequence.tokens))
            assert set(table[: first // 16]) <= {NO_BLOCK}
            assert sequence.cached_tokens < sequence.prompt_length
            for position in range(first, sequence.computed):
                assert self.memory[slot(sequence, window, position)] == meaning(sequence, position)

    def teardown(self):
        if hasattr(self, "cache"):
            self.encoded.update(PICTURES)
            self.step(CONTEXT * (len(self.live) + 1), fails=False)
            assert (self.live, self.cache.used) == ([], 0)
            self.every_block_and_state_is_in_one_place()


TestAccounts = Accounts.TestCase
TestAccounts.settings = settings(max_examples=150, stateful_step_count=40)
