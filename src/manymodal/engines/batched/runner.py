"""Runs one planned step through the model. All of the engine's tensors live here."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from manymodal.backends.ops import Rotation, Segment
from manymodal.core.engine import Score
from manymodal.engines.batched.media_cache import MediaCache
from manymodal.engines.batched.scheduler import Chunk, StepLimits
from manymodal.engines.batched.sequence import Sequence
from manymodal.engines.sampler import Sampler, sample_next, score_tokens
from manymodal.layers.attention import HIDDEN
from manymodal.layers.decoder import Decoder

_SCORED_AT_ONCE = 48


@dataclass(slots=True)
class ChunkResult:
    prompt_scores: list[Score] = field(default_factory=list)
    token_id: int | None = None
    score: Score | None = None
    draft_logits: Tensor | None = None  # a row after each drafted token, good until the next step


class Runner:
    def __init__(self, decoder: Decoder, cache_blocks: int, limits: StepLimits, media: MediaCache) -> None:
        self._decoder = decoder
        self._device = decoder.kernels.device
        rows = max(limits.sequences + limits.prefill_tokens, limits.rows_with_drafts)
        self._body = decoder.body_program(rows, cache_blocks)
        self._head = decoder.head_program(max(limits.sequences, limits.rows_with_drafts, _SCORED_AT_ONCE))
        self.media = media

    def run(self, chunks: list[Chunk], samplers: Mapping[Sequence, Sampler]) -> list[ChunkResult]:
        """No sequence or sampler changes, so a step that fails can be run again in parts."""
        segments = [Segment(chunk.start, chunk.rows, chunk.sequence.blocks) for chunk in chunks]
        hidden = self._body.run({HIDDEN: self._embed(chunks)}, segments, self._rotation(chunks))

        results = [ChunkResult() for _ in chunks]
        last_rows, picking, awaiting_token = [], [], []
        draft_rows: list[int] = []
        row = 0
        for chunk, result in zip(chunks, results, strict=True):
            sampler = samplers[chunk.sequence]
            if chunk.sequence.unscored:
                result.prompt_scores = self._score_prompt(chunk, hidden[row : row + chunk.rows], sampler)
            row += chunk.rows
            if chunk.reaches_end and sampler.sampling.max_tokens > 0:
                last_rows.append(row - len(chunk.draft) - 1)
                draft_rows += range(row - len(chunk.draft), row)
                picking.append(sampler)
                awaiting_token.append(result)
        if not picking:
            return results

        logits = self._head.run({HIDDEN: hidden if len(last_rows) == row else hidden[last_rows + draft_rows]})
        if draft_rows:
            logits, *after_drafts = logits.split([len(picking), *(len(chunk.draft) for chunk in chunks)])
            for result, after_draft in zip(results, after_drafts, strict=True):
                result.draft_logits = after_draft
        for result, pick in zip(awaiting_token, sample_next(self._decoder.kernels, logits, picking), strict=True):
            result.token_id, result.score = pick
        return results

    def pick_after_draft(self, result: ChunkResult, index: int, sampler: Sampler) -> tuple[int, Score | None]:
        """The token after a draft's `index`th, for a sampler that has accepted the draft that far."""
        assert result.draft_logits is not None
        return sample_next(self._decoder.kernels, result.draft_logits[index : index + 1], [sampler])[0]

    def _rotation(self, chunks: list[Chunk]) -> Rotation:
        positions = [p for chunk in chunks for p in chunk.sequence.positions(chunk.start, chunk.start + chunk.rows)]
        alphas = None
        if any(chunk.sequence.ntk_alpha != 1 for chunk in chunks):
            alphas = torch.tensor([chunk.sequence.ntk_alpha for chunk in chunks for _ in range(chunk.rows)])
        return self._decoder.rotary.at(torch.tensor(positions, device=self._device), alphas)

    def _embed(self, chunks: list[Chunk]) -> Tensor:
        ids = [token for sequence, start, end, draft in chunks for token in (*sequence.tokens[start:end], *draft)]
        embeddings = self._decoder.embedding.lookup(torch.tensor(ids, device=self._device))
        row = 0
        for sequence, start, end, draft in chunks:
            for span in sequence.media_in(start, end):
                first, last = max(start, span.start), min(end, span.end)
                encoded = self.media.embeddings(span)[first - span.start : last - span.start]
                embeddings[row + first - start : row + last - start] = encoded
            row += end - start + len(draft)
        return embeddings

    def _score_prompt(self, chunk: Chunk, hidden: Tensor, sampler: Sampler) -> list[Score]:
        sequence = chunk.sequence
        first, last = max(chunk.start, sequence.unscored.start), min(chunk.end, sequence.unscored.stop)
        scores = []
        for start in range(first, last, _SCORED_AT_ONCE):
            end = min(start + _SCORED_AT_ONCE, last)
            logits = self._head.run({HIDDEN: hidden[start - chunk.start : end - chunk.start]})
            scores += score_tokens(logits, sequence.tokens[start + 1 : end + 1], sampler.sampling.logprobs or 0)
        return scores
