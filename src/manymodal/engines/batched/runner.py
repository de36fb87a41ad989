"""Runs one planned step through the model. All of the engine's tensors live here."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from manymodal.core.engine import Score
from manymodal.engines.batched.media_cache import MediaCache
from manymodal.engines.batched.scheduler import Chunk, StepLimits
from manymodal.engines.batched.sequence import Sequence
from manymodal.engines.sampler import Sampler, sample_next, score_tokens
from manymodal.kernels.interface import Rotation, Segment
from manymodal.nn.blocks import HIDDEN
from manymodal.nn.decoder import Decoder

_SCORED_AT_ONCE = 48


@dataclass(slots=True)
class ChunkResult:
    prompt_scores: list[Score] = field(default_factory=list)
    token_id: int | None = None
    score: Score | None = None


class Runner:
    def __init__(self, decoder: Decoder, cache_blocks: int, limits: StepLimits, media: MediaCache) -> None:
        self._decoder = decoder
        self._device = decoder.kernels.device
        self._body = decoder.body_program(limits.sequences + limits.prefill_tokens, cache_blocks)
        self._head = decoder.head_program(max(limits.sequences, _SCORED_AT_ONCE))
        self.media = media

    def run(self, chunks: list[Chunk], samplers: Mapping[Sequence, Sampler]) -> list[ChunkResult]:
        """No sequence or sampler changes, so a step that fails can be run again in parts."""
        segments = [Segment(start, end - start, sequence.blocks) for sequence, start, end in chunks]
        hidden = self._body.run({HIDDEN: self._embed(chunks)}, segments, self._rotation(chunks))

        results = [ChunkResult() for _ in chunks]
        last_rows, picking, awaiting_token = [], [], []
        row = 0
        for chunk, result in zip(chunks, results, strict=True):
            sampler, rows = samplers[chunk.sequence], chunk.end - chunk.start
            if chunk.sequence.unscored:
                result.prompt_scores = self._score_prompt(chunk, hidden[row : row + rows], sampler)
            row += rows
            if chunk.reaches_end and sampler.sampling.max_tokens > 0:
                last_rows.append(row - 1)
                picking.append(sampler)
                awaiting_token.append(result)
        if picking:
            logits = self._head.run({HIDDEN: hidden if len(last_rows) == row else hidden[last_rows]})
            for result, pick in zip(awaiting_token, sample_next(self._decoder.kernels, logits, picking), strict=True):
                result.token_id, result.score = pick
        return results

    def _rotation(self, chunks: list[Chunk]) -> Rotation:
        positions = [position for sequence, start, end in chunks for position in sequence.positions(start, end)]
        alphas = None
        if any(chunk.sequence.ntk_alpha != 1 for chunk in chunks):
            alphas = torch.tensor([sequence.ntk_alpha for sequence, start, end in chunks for _ in range(start, end)])
        return self._decoder.rotary.at(torch.tensor(positions, device=self._device), alphas)

    def _embed(self, chunks: list[Chunk]) -> Tensor:
        ids = [token for sequence, start, end in chunks for token in sequence.tokens[start:end]]
        embeddings = self._decoder.embedding.lookup(torch.tensor(ids, device=self._device))
        row = 0
        for sequence, start, end in chunks:
            for span in sequence.media_in(start, end):
                first, last = max(start, span.start), min(end, span.end)
                encoded = self.media.embeddings(span)[first - span.start : last - span.start]
                embeddings[row + first - start : row + last - start] = encoded
            row += end - start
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
