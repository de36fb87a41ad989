"""Chooses what each step computes. It holds no tensors, so it can be tested without a model."""

from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from manymodal.backends.cache import BLOCK_TOKENS
from manymodal.backends.ops import Backend
from manymodal.core.prompt import MediaSpan
from manymodal.engines.batched.cache import PagedCache
from manymodal.engines.batched.sequence import Sequence

_ROWS_FOR_A_DRAFT_MODEL = 6


@dataclass(frozen=True)
class StepLimits:
    sequences: int
    prefill_tokens: int
    prefill_tokens_beside_streams: int  # smaller, since every running stream waits for the step
    rows_with_drafts: int = 0  # a step with fewer rows is filled up with guessed tokens
    scored_tokens: int = 128  # of prompts that want logprobs, since each takes a row of logits
    graph_rows: int = 0  # steps of up to this many are captured as graphs, where the backend has them
    bidirectional_span: int = 0  # the longest, by which a step may go over its prefill tokens

    @classmethod
    def of(
        cls,
        backend: Backend,
        sequences: int,
        *,
        drafts: bool = True,
        draft_model: bool = False,
        graphs: bool = True,
        bidirectional_span: int = 0,
    ) -> "StepLimits":
        # On a CPU the products are at full speed by about a hundred rows, and more only make streams wait.
        prefill = (256, 128) if backend.device.type == "cpu" else (2048, 1024)
        with_drafts = backend.cheap_rows if drafts else 0
        if draft_model:  # its rows need not be cheap, since their cost is measured
            with_drafts = max(with_drafts, _ROWS_FOR_A_DRAFT_MODEL)
        graph_rows = max(sequences, with_drafts) if graphs else 0
        return cls(sequences, *prefill, with_drafts, graph_rows=graph_rows, bidirectional_span=bidirectional_span)

    @property
    def rows(self) -> int:
        return max(self.sequences + self.prefill_tokens + self.bidirectional_span, self.rows_with_drafts)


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

    @property
    def scored(self) -> range:
        """Its positions whose logits score the prompt."""
        unscored = self.sequence.unscored
        return range(max(self.start, unscored.start), min(self.end, unscored.stop))


class Scheduler:
    def __init__(self, cache: PagedCache, limits: StepLimits, encoded_media: Container[bytes] = ()) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._limits = limits
        self.max_sequences = min(limits.sequences, cache.states.max_sequences) if cache.states else limits.sequences
        self._encoded_media = encoded_media

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.cache.release(sequence)

    def plan(self) -> list[Chunk]:
        """One token for every stream, then as much prefill as the limits allow, then drafts."""
        for sequence in self.running:
            if sequence.pending > 1:
                self._reuse_prefix(sequence)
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
                streams[index] = self._with_lookup(chunk, -(-spare_rows // (len(streams) - index)))
                spare_rows -= len(streams[index].draft)
        return streams + prefill

    def plan_ahead(self, chunks: list[Chunk]) -> list[Chunk]:
        """For each, the token that it is about to pick. There are none if that could mean preempting another."""
        if self.cache.spare_blocks(self.running) < sum(chunk.end % BLOCK_TOKENS == 0 for chunk in chunks):
            return []
        if self.cache.states and self.cache.states.pool.available < len(chunks):
            return []
        for chunk in chunks:
            self.cache.extend(chunk.sequence, chunk.end + 1)
        return [Chunk(chunk.sequence, chunk.end, chunk.end + 1) for chunk in chunks]

    def with_draft(self, chunk: Chunk, guesses: Iterable[int]) -> Chunk:
        """A stream's chunk with as many of these as there is room for, in place of any that it had."""
        sequence = chunk.sequence
        room = int(min(self.cache.reach(sequence, self.running), sequence.longest_with_these_keys)) - chunk.end
        draft = tuple(guesses)[: max(room, 0)]
        self.cache.extend(sequence, chunk.end + len(draft))
        return chunk._replace(draft=draft)

    def awaited_media(self, sequence: Sequence) -> MediaSpan | None:
        """The first span that the sequence has yet to pass and that is not encoded."""
        ahead = sequence.media_in(sequence.computed, sequence.prompt_length)
        return next((span for span in ahead if span.key not in self._encoded_media), None)

    def commit(self, chunk: Chunk) -> None:
        """Record that a chunk's keys and values are in the cache."""
        sequence = chunk.sequence
        self.cache.commit(sequence, chunk.end)
        if len(sequence.tokens) > sequence.longest_with_these_keys:
            self._restart(sequence)
            sequence.switch_to_long_rope()

    def _restart(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        sequence.restarts += 1

    def _make_room(self) -> None:
        # The youngest gives way, so the oldest always finishes: alone, any sequence fits the cache.
        while self.cache.spare_blocks(self.running) < 0:
            self._restart(sequence := self.running.pop())
            self.waiting.appendleft(sequence)
            self.preemptions += 1

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_sequences:
            sequence = self.waiting[0]
            self._reuse_prefix(sequence)
            # A spare block for each running stream keeps a newcomer from being preempted at once.
            if self.cache.spare_blocks([*self.running, sequence]) < len(self.running):
                self.cache.release(sequence)
                if not sequence.restarts:
                    sequence.cached_tokens = 0
                return
            self.running.append(self.waiting.popleft())

    def _plan_prefill(self, budget: int) -> list[Chunk]:
        prefilling = [sequence for sequence in self.running if sequence.pending > 1]
        chunks: list[Chunk] = []
        scoring_budget = self._limits.scored_tokens
        for sequence in self._short_ones_first(prefilling, budget // 2):
            if budget <= 0:
                break
            if any(self._can_share_next_step(sequence, chunk) for chunk in chunks):
                continue
            end = min(sequence.computed + budget, len(sequence.tokens), self.cache.reach(sequence, self.running))
            if span := self.awaited_media(sequence):
                end = min(end, span.start)
            if len(unscored := sequence.unscored) > scoring_budget:
                end = min(end, unscored.start + scoring_budget)
            if self.cache.states:
                end = self.cache.states.chunk_end(sequence, end, prefilling)
            if end > sequence.computed and (span := sequence.bidirectional_span_around(end)):
                end = span.start if span.start > sequence.computed else span.end
            if end > sequence.computed:
                chunks.append(chunk := self._chunk(sequence, end - sequence.computed))
                budget -= chunk.rows
                scoring_budget = max(scoring_budget - len(chunk.scored), 0)
        return chunks

    def _can_share_next_step(self, sequence: Sequence, chunk: Chunk) -> bool:
        """Whether a neighbour's chunk computes its next block, and with recurrent layers a state to go on from."""
        ahead, filled = sequence.reusable_blocks, chunk.filled_blocks
        if self.cache.states and chunk.end % BLOCK_TOKENS:
            return False
        index = filled.stop - 1 if self.cache.states else ahead.start
        return index in ahead and index in filled and sequence.block_key(index) == chunk.sequence.block_key(index)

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

    def _reuse_prefix(self, sequence: Sequence) -> None:
        saved = self.cache.reuse_prefix(sequence)
        if not sequence.restarts:  # finding its own work again saves the client nothing
            sequence.cached_tokens += saved

    def _chunk(self, sequence: Sequence, tokens: int) -> Chunk:
        end = sequence.computed + tokens
        self.cache.extend(sequence, end)
        return Chunk(sequence, sequence.computed, end)

    def _with_lookup(self, chunk: Chunk, most: int) -> Chunk:
        sequence = chunk.sequence
        if sequence.proposer is None or self.cache.states:  # a state cannot be taken back to before a wrong guess
            return chunk
        return self.with_draft(chunk, sequence.proposer.propose(sequence.tokens, most))
