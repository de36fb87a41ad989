"""Runs one planned step through the model. All of the engine's tensors live here."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from manymodal.backends.cache import Window, blocks_for
from manymodal.backends.step import MediaRows, Segment, Step, StepBuffers
from manymodal.core.engine import Score
from manymodal.core.prompt import Position
from manymodal.engines.batched.media_cache import MediaCache
from manymodal.engines.batched.scheduler import Chunk, StepLimits
from manymodal.engines.batched.sequence import Sequence
from manymodal.engines.sampler import Sampler, sample_next, score_tokens
from manymodal.layers.model import Model


@dataclass(slots=True)
class ChunkResult:
    prompt_scores: list[Score] = field(default_factory=list)
    token_id: int | None = None
    score: Score | None = None
    draft_logits: Tensor | None = None  # a row after each drafted token, good until the next step


class Runner:
    def __init__(
        self,
        model: Model,
        blocks: Mapping[Window | None, int],
        limits: StepLimits,
        context_length: int,
        media: MediaCache,
    ) -> None:
        self.model, self.media = model, media
        rows = max(limits.sequences + limits.prefill_tokens, limits.rows_with_drafts)
        self._buffers = StepBuffers(rows, limits.sequences, blocks_for(context_length), blocks)
        model.allocate(rows, blocks)

    def run(self, chunks: list[Chunk], samplers: Mapping[Sequence, Sampler]) -> list[ChunkResult]:
        """No sequence or sampler changes, so a step that fails can be run again in parts."""
        results = [ChunkResult() for _ in chunks]
        picking: list[tuple[ChunkResult, Sampler]] = []
        last_rows: list[int] = []
        other_rows: list[int] = []  # chunk by chunk, those that score its prompt or that follow its drafted tokens
        row = 0
        for chunk, result in zip(chunks, results, strict=True):
            other_rows += [row + position - chunk.start for position in chunk.scored]
            row += chunk.rows
            other_rows += range(row - len(chunk.draft), row)
            if chunk.reaches_end and (sampler := samplers[chunk.sequence]).sampling.max_tokens > 0:
                last_rows.append(row - len(chunk.draft) - 1)
                picking.append((result, sampler))

        logits = self.model.forward(self._step(chunks, last_rows + other_rows))
        if other_rows:
            self._hand_out(logits[len(last_rows) :], chunks, results, samplers)
        if picking:
            picks = sample_next(self.model.backend, logits[: len(picking)], [sampler for _, sampler in picking])
            for (result, _), pick in zip(picking, picks, strict=True):
                result.token_id, result.score = pick
        return results

    def pick_after_draft(self, result: ChunkResult, index: int, sampler: Sampler) -> tuple[int, Score | None]:
        """The token after a draft's `index`th, for a sampler that has accepted the draft that far."""
        assert result.draft_logits is not None
        return sample_next(self.model.backend, result.draft_logits[index : index + 1], [sampler])[0]

    def _step(self, chunks: list[Chunk], logit_rows: list[int]) -> Step:
        segments, media = [], []
        tokens: list[int] = []
        positions: list[Position] = []
        for chunk in chunks:
            sequence, start, end, draft = chunk
            segments.append(Segment(start, chunk.rows, sequence.block_tables, sequence.rope_stretch))
            for span in sequence.media_in(start, end):
                first, last = max(start, span.start), min(end, span.end)
                embeddings = self.media.embeddings(span)[first - span.start : last - span.start]
                media.append(MediaRows(len(tokens) + first - start, embeddings))
            tokens += (*sequence.tokens[start:end], *draft)
            positions += sequence.positions(start, start + chunk.rows)
        return self._buffers.fill(segments, tokens=tokens, positions=positions, logit_rows=logit_rows, media=media)

    @staticmethod
    def _hand_out(
        logits: Tensor, chunks: list[Chunk], results: list[ChunkResult], samplers: Mapping[Sequence, Sampler]
    ) -> None:
        by_chunk = logits.split([len(chunk.scored) + len(chunk.draft) for chunk in chunks])
        for chunk, result, own in zip(chunks, results, by_chunk, strict=True):
            scored, sequence = chunk.scored, chunk.sequence
            result.draft_logits = own[len(scored) :]
            if scored:
                targets = sequence.tokens[scored.start + 1 : scored.stop + 1]
                alternatives = samplers[sequence].sampling.logprobs or 0
                result.prompt_scores = score_tokens(own[: len(scored)], targets, alternatives)
