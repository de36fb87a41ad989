"""Chooses what each step computes. It holds no tensors, so it can be tested without a model."""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from manymodal.backends.ops import BLOCK_TOKENS, blocks_for
from manymodal.core.prompt import MediaSpan
from manymodal.engines.batched.cache import BlockPool
from manymodal.engines.batched.sequence import Sequence


@dataclass(frozen=True)
class StepLimits:
    sequences: int
    prefill_tokens: int
    prefill_tokens_beside_streams: int  # smaller, since every running stream waits for the step
    rows_with_drafts: int = 0  # a step with fewer rows is filled up with guessed tokens


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()  # guesses at the tokens after `end`, which are run with it

    @property
    def rows(self) -> int:
        return self.end - self.start + len(self.draft)

    @property
    def reaches_end(self) -> bool:
        return self.end == len(self.sequence.tokens)

    @property
    def filled_blocks(self) -> range:
        return range(self.start // BLOCK_TOKENS, self.end // BLOCK_TOKENS)


class Scheduler:
    def __init__(self, pool: BlockPool, limits: StepLimits, encoded_media: Container[bytes] = ()) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._limits = limits
        self._encoded_media = encoded_media

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def plan(self) -> list[Chunk]:
        """One token for every stream, then as much prefill as the limits allow, then drafts."""
        self._make_room()
        self._admit()
        streams = [
            self._chunk(sequence, 1)
            for sequence in self.running
            if sequence.pending == 1 and not self.awaited_media(sequence)
        ]
        limits = self._limits
        prefill = self._plan_prefill(limits.prefill_tokens_beside_streams if streams else limits.prefill_tokens)
        spare_rows = limits.rows_with_drafts - len(streams) - sum(chunk.rows for chunk in prefill)
        for index, chunk in enumerate(streams):
            if spare_rows > 0:
                streams[index] = self._with_draft(chunk, -(-spare_rows // (len(streams) - index)))
                spare_rows -= len(streams[index].draft)
        return streams + prefill

    def awaited_media(self, sequence: Sequence) -> MediaSpan | None:
        """The first span that the sequence has yet to pass and that is not encoded."""
        ahead = sequence.media_in(sequence.computed, sequence.prompt_length)
        return next((span for span in ahead if span.key not in self._encoded_media), None)

    def commit(self, chunk: Chunk) -> None:
        """Record that a chunk's keys and values are in the cache."""
        sequence = chunk.sequence
        sequence.computed = chunk.end
        for index in chunk.filled_blocks:
            self.pool.publish(sequence.blocks[index], sequence.block_key(index))
        if (unused := sequence.missing_blocks) < 0:  # taken for a draft that was wrong
            self.pool.release(sequence.blocks[unused:])
            del sequence.blocks[unused:]

    def _spare_blocks(self) -> int:
        """Blocks left once every running sequence has room for the tokens it already has."""
        return self.pool.available - sum(max(sequence.missing_blocks, 0) for sequence in self.running)

    def _make_room(self) -> None:
        # The youngest gives way, so the oldest always finishes: alone, any sequence fits the cache.
        while self._spare_blocks() < 0:
            sequence = self.running.pop()
            self._release(sequence)
            sequence.was_preempted = True
            self.waiting.appendleft(sequence)
            self.preemptions += 1

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._limits.sequences:
            sequence = self.waiting[0]
            self._reuse_cached_blocks(sequence)
            # A spare block for each running stream keeps a newcomer from being preempted at once.
            if sequence.missing_blocks + len(self.running) > self._spare_blocks():
                self._release(sequence)
                if not sequence.was_preempted:
                    sequence.cached_tokens = 0
                return
            self.running.append(self.waiting.popleft())

    def _plan_prefill(self, budget: int) -> list[Chunk]:
        prefilling = [sequence for sequence in self.running if sequence.pending > 1]
        for sequence in prefilling:
            self._reuse_cached_blocks(sequence)
        chunks: list[Chunk] = []
        being_computed: set[bytes] = set()
        for sequence in self._short_ones_first(prefilling, budget // 2):
            if sequence.next_reusable_key() in being_computed:
                continue  # a neighbour computes this block now, and it can be shared next step
            end = sequence.computed + min(sequence.pending, budget)
            if span := self.awaited_media(sequence):
                end = min(end, span.start)
            if end > sequence.computed:
                chunks.append(chunk := self._chunk(sequence, end - sequence.computed))
                being_computed.update(sequence.block_key(index) for index in chunk.filled_blocks)
                budget -= chunk.end - chunk.start
        return chunks

    @staticmethod
    def _short_ones_first(prefilling: list[Sequence], allowance: int) -> list[Sequence]:
        """Oldest first, except that prompts which fit in `allowance` need not wait behind a long one."""
        short, rest = [], []
        for sequence in prefilling:
            if sequence.pending <= allowance:
                allowance -= sequence.pending
                short.append(sequence)
            else:
                rest.append(sequence)
        return short + rest

    def _reuse_cached_blocks(self, sequence: Sequence) -> None:
        while (key := sequence.next_reusable_key()) and (block := self.pool.share(key)) is not None:
            sequence.blocks.append(block)
            sequence.computed += BLOCK_TOKENS
            if not sequence.was_preempted:  # finding its own work again saves the client nothing
                sequence.cached_tokens += BLOCK_TOKENS

    def _chunk(self, sequence: Sequence, tokens: int) -> Chunk:
        end = sequence.computed + tokens
        self._extend(sequence, end)
        return Chunk(sequence, sequence.computed, end)

    def _with_draft(self, chunk: Chunk, most: int) -> Chunk:
        sequence = chunk.sequence
        if sequence.drafter is None:
            return chunk
        room = (len(sequence.blocks) + self._spare_blocks()) * BLOCK_TOKENS - chunk.end
        draft = tuple(sequence.drafter.draft(sequence.tokens, min(most, room)))
        self._extend(sequence, chunk.end + len(draft))
        return chunk._replace(draft=draft)

    def _extend(self, sequence: Sequence, tokens: int) -> None:
        sequence.blocks += [self.pool.allocate() for _ in range(blocks_for(tokens) - len(sequence.blocks))]

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
