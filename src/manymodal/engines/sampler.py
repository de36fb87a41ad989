"""From logits to the next token and its score. Every engine samples here, so they agree."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from manymodal.backends.ops import NO_TOKEN, Backend, Draw
from manymodal.core.engine import Score
from manymodal.core.errors import GenerationFailed
from manymodal.core.sampling import FinishReason, Sampling

# JSON has no infinity, and this is the floor that OpenAI reports.
LOWEST_LOGPROB = -9999.0
_COLDEST = 1e-6
_SCORED_AT_ONCE = 64  # rows, since scoring copies them
NOT_FINITE = "The model's output for this request holds NaN or infinity. Try serving it with --dtype float32."


def _sent(values: Tensor, beside: Tensor) -> Tensor:
    """An ordinary copy would wait for the device, once for each sequence."""
    return values.to(beside.device, non_blocking=True)


class Sampler:
    """One choice's sampling state."""

    def __init__(self, sampling: Sampling, prompt_ids: Sequence[int]) -> None:
        self.sampling = sampling
        self.generated = 0
        self._counts: Counter[int] = Counter()
        self._seen = set(prompt_ids) if sampling.repetition_penalty != 1 else set()
        self._seen_ids: Tensor | None = None
        self._guide = sampling.constraint.start(sampling.stop_token_ids) if sampling.constraint else None

    def adjust(self, logits: Tensor) -> None:
        """Apply the bias, the penalties and the constraint in place."""
        sampling = self.sampling
        if sampling.repetition_penalty != 1:
            if self._seen_ids is None:
                self._seen_ids = _sent(torch.tensor(list(self._seen)), logits)
            seen, penalty = logits[self._seen_ids], sampling.repetition_penalty
            logits[self._seen_ids] = torch.where(seen > 0, seen / penalty, seen * penalty)
        shifts = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self._counts.items():
                shifts[token] = shifts.get(token, 0) - sampling.presence_penalty - sampling.frequency_penalty * count
        if shifts:
            logits[_sent(torch.tensor(list(shifts)), logits)] += _sent(torch.tensor(list(shifts.values())), logits)
        if self._guide and (banned := self._guide.banned(lambda: int(logits.argmax()))) is not None:
            logits.masked_fill_(_sent(torch.from_numpy(banned), logits), -torch.inf)

    def draw(self) -> Draw:
        sampling = self.sampling
        temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0.0
        return Draw(temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.uniform(self.generated))

    def accept(self, token_id: int) -> FinishReason | None:
        self.generated += 1
        self._counts[token_id] += 1
        if token_id not in self._seen:
            self._seen.add(token_id)
            if self._seen_ids is not None:
                self._seen_ids = torch.cat([self._seen_ids, _sent(torch.tensor([token_id]), self._seen_ids)])
        reason = self.sampling.finish_reason(token_id, self.generated)
        if not self._guide:
            return reason
        if reason == "stop":  # a request's own stop token can cut the format short
            return reason if self._guide.satisfied else "length"
        self._guide.accept(token_id)
        return "stop" if self._guide.exhausted else reason


def score_tokens(logits: Tensor, token_ids: Sequence[int], alternatives: int) -> list[Score]:
    """Score each row's token."""
    if len(logits) > _SCORED_AT_ONCE:
        starts = range(0, len(logits), _SCORED_AT_ONCE)
        parts = (slice(start, start + _SCORED_AT_ONCE) for start in starts)
        return [score for rows in parts for score in score_tokens(logits[rows], token_ids[rows], alternatives)]
    logprobs = logits.float().log_softmax(-1).clamp_(min=LOWEST_LOGPROB)
    own = logprobs[range(len(token_ids)), token_ids]
    if own.isnan().any():
        raise GenerationFailed(NOT_FINITE)
    top = logprobs.topk(min(alternatives, logprobs.shape[1]))
    return [
        Score(logprob, list(zip(ids, values, strict=True)))
        for logprob, ids, values in zip(own.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    ]


def sample_next(backend: Backend, logits: Tensor, samplers: Sequence[Sampler]) -> list[tuple[int, Score | None]]:
    """Pick a token for each row. This changes `logits`, and leaves the samplers ready to pick again."""
    wanted = {row: s.sampling.logprobs for row, s in enumerate(samplers) if s.sampling.logprobs is not None}
    raw = logits[list(wanted)] if wanted else None
    for row, sampler in zip(logits, samplers, strict=True):
        sampler.adjust(row)
    tokens = backend.sample(logits, [sampler.draw() for sampler in samplers])
    if NO_TOKEN in tokens:
        raise GenerationFailed(NOT_FINITE)
    scores = {}
    if raw is not None:
        scored = zip(wanted, score_tokens(raw, [tokens[row] for row in wanted], max(wanted.values())), strict=True)
        scores = {row: Score(score.logprob, score.top[: wanted[row]]) for row, score in scored}
    return [(token, scores.get(row)) for row, token in enumerate(tokens)]
