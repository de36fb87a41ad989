"""Runs one planned step through the model. All of the engine's tensors live here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from manymodal.backends.cache import NO_STATE, Window, blocks_for
from manymodal.backends.step import MediaRows, Segment, Step, StepBuffers
from manymodal.core.engine import Score
from manymodal.core.prompt import Position
from manymodal.engines.batched.media_cache import MediaCache
from manymodal.engines.batched.scheduler import Chunk, StepLimits
from manymodal.engines.batched.sequence import Sequence
from manymodal.engines.sampler import Pick, Sampler, sample_next, score_tokens, start_picking
from manymodal.layers.model import Model


@dataclass(slots=True)
class ChunkResult:
    prompt_scores: list[Score] = field(default_factory=list)
    picks: list[Pick] = field(default_factory=list)  # after its last token, and perhaps after each drafted one
    draft_logits: Tensor | None = None  # a row after each drafted token that has no pick, good until the next step


class LaunchedStep(NamedTuple):
    token_ids: Tensor | None  # those being picked, on the device
    wait: Callable[[], list[ChunkResult]]


class _Ahead(NamedTuple):
    """Logits from a forward pass that was launched before its step was planned."""

    rows: Mapping[object, int]
    logits: Tensor


def _identity(chunk: Chunk) -> object:
    """A sequence that has been restarted has other blocks, even if it is back at the same token."""
    return chunk.sequence, chunk.start, chunk.end, chunk.sequence.restarts


class Runner:
    def __init__(
        self,
        model: Model,
        blocks: Mapping[Window | None, int],
        states: int,
        limits: StepLimits,
        context_length: int,
        media: MediaCache,
    ) -> None:
        self.model, self.media, self._backend = model, media, model.backend
        self._buffers = StepBuffers(limits.rows, limits.sequences, blocks_for(context_length), blocks)
        self._ahead: _Ahead | None = None
        model.allocate(limits.rows, blocks, states)
        self.has_graphs = bool(limits.graph_rows) and model.capture(limits.graph_rows, context_length)

    def run(self, chunks: list[Chunk], samplers: Mapping[Sequence, Sampler]) -> LaunchedStep:
        """No sequence or sampler changes, so a step that fails can be run again in parts."""
        results = [ChunkResult() for _ in chunks]
        picking: list[tuple[int, ChunkResult, Sampler, tuple[int, ...]]] = []
        other_rows: list[int] = []  # chunk by chunk, those that score its prompt or that are left for later picks
        row = 0
        for chunk, result in zip(chunks, results, strict=True):
            other_rows += [row + position - chunk.start for position in chunk.scored]
            row += chunk.rows
            left = self._picks_left(chunk, sampler := samplers[chunk.sequence])
            other_rows += range(row - left, row)
            if chunk.reaches_end and sampler.sampling.max_tokens > 0:
                last, draft = row - len(chunk.draft) - 1, chunk.draft
                picking += [(last + n, result, sampler, draft[:n]) for n in range(len(draft) - left + 1)]

        with self._backend.running_steps():
            logits = self._logits(chunks, [row for row, *_ in picking] + other_rows)
            if other_rows:
                self._hand_out(logits[len(picking) :], chunks, results, samplers)
            if not picking:
                self.finish()
                return LaunchedStep(None, lambda: results)
            _, owners, pickers, drafts = zip(*picking, strict=True)
            token_ids, wait_for_picks = start_picking(self._backend, logits[: len(picking)], pickers, drafts)

        def wait() -> list[ChunkResult]:
            for result, pick in zip(owners, wait_for_picks(), strict=True):
                result.picks.append(pick if result.picks else pick.checked())
            return results

        return LaunchedStep(token_ids, wait)

    def run_ahead(self, chunks: list[Chunk], token_ids: Tensor, rows: list[int]) -> None:
        """Launch the forward pass for chunks whose one token is still being picked, at those rows of `token_ids`."""
        with self._backend.running_steps():
            step = replace(self._step(chunks, list(range(len(chunks)))), tokens=self._select(token_ids, rows))
            self._ahead = _Ahead({_identity(chunk): row for row, chunk in enumerate(chunks)}, self.model.forward(step))

    def has_run_ahead(self, chunk: Chunk) -> bool:
        return self._ahead is not None and _identity(chunk) in self._ahead.rows

    def finish(self) -> None:
        """Wait for what has been launched, and forget it."""
        self._ahead = None
        with self._backend.running_steps():
            self._backend.download([])()

    def pick_after_draft(self, result: ChunkResult, index: int, sampler: Sampler) -> Pick:
        """The token after a draft's `index`th, for a sampler that has accepted the draft that far."""
        if index + 1 < len(result.picks):
            return result.picks[index + 1].checked()
        assert result.draft_logits is not None
        with self._backend.running_steps():
            return sample_next(self._backend, result.draft_logits[index], sampler)

    def _picks_left(self, chunk: Chunk, sampler: Sampler) -> int:
        """Picks after a draft may go unused, but each later one would wait for a GPU."""
        return 0 if self._backend.is_asynchronous and sampler.takes_drafts else len(chunk.draft)

    def _logits(self, chunks: list[Chunk], logit_rows: list[int]) -> Tensor:
        is_done = all(self.has_run_ahead(chunk) and not chunk.draft for chunk in chunks)
        ahead, self._ahead = self._ahead, None
        if ahead and is_done:
            return self._select(ahead.logits, [ahead.rows[_identity(chunk)] for chunk in chunks])
        return self.model.forward(self._step(chunks, logit_rows))

    def _select(self, x: Tensor, rows: list[int]) -> Tensor:
        return x if rows == list(range(len(x))) else x[self._backend.upload(torch.tensor(rows))]

    def _step(self, chunks: list[Chunk], logit_rows: list[int]) -> Step:
        segments, media = [], []
        tokens: list[int] = []
        positions: list[Position] = []
        for chunk in chunks:
            sequence, start, end, draft = chunk
            states = sequence.states.get(start, NO_STATE), sequence.states.get(end, NO_STATE)
            segments.append(
                Segment(start, chunk.rows, sequence.block_tables, sequence.rope_stretch, sequence.adapter_id, states)
            )
            for span in sequence.media_in(start, end):
                first, last = max(start, span.start), min(end, span.end)
                embeddings = self.media.embeddings(span)[first - span.start : last - span.start]
                media.append(MediaRows(len(tokens) + first - start, embeddings, span.bidirectional))
            tokens += (*sequence.tokens[start:end], *draft)
            positions += sequence.positions(start, start + chunk.rows)
        return self._buffers.fill(segments, tokens=tokens or 0, positions=positions, logit_rows=logit_rows, media=media)

    def _hand_out(
        self, logits: Tensor, chunks: list[Chunk], results: list[ChunkResult], samplers: Mapping[Sequence, Sampler]
    ) -> None:
        by_chunk = logits.split([len(c.scored) + self._picks_left(c, samplers[c.sequence]) for c in chunks])
        for chunk, result, own in zip(chunks, results, by_chunk, strict=True):
            scored, sequence = chunk.scored, chunk.sequence
            result.draft_logits = own[len(scored) :]
            if scored:
                targets = sequence.tokens[scored.start + 1 : scored.stop + 1]
                alternatives = samplers[sequence].sampling.prompt_alternatives
                result.prompt_scores = score_tokens(own[: len(scored)], targets, alternatives)
