"""From logits to the next token and its score. Every engine samples here, so they agree."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manymodal.backends.ops import NO_TOKEN, Backend, Draw, Penalty
from manymodal.core.engine import Score
from manymodal.core.errors import GenerationFailed
from manymodal.core.sampling import FinishReason, Sampling, TokenMask
from manymodal.engines.token_filter import TokenFilter

# JSON has no infinity, and this is the floor that OpenAI reports.
LOWEST_LOGPROB = -9999.0
_COLDEST = 1e-6
_SCORED_AT_ONCE = 64  # rows, since scoring copies them
NOT_FINITE = "The model's output for this request holds NaN or infinity. Try serving it with --dtype float32."


class Sampler:
    """One choice's sampling state. A `draft` is tokens to be taken as if they had been accepted."""

    def __init__(self, sampling: Sampling, prompt_ids: Sequence[int]) -> None:
        self.sampling = sampling
        self.generated = 0
        self._counts: Counter[int] = Counter()
        self._seen = set(prompt_ids) if sampling.repetition_penalty != 1 else set()
        self._seen_ids = np.fromiter(self._seen, np.int32)
        self._guide = sampling.constraint.start(sampling.stop_token_ids) if sampling.constraint else None
        self._filter = TokenFilter.of(sampling)
        self.takes_drafts = not (sampling.constraint or sampling.bad_words)

    def penalty(self, draft: Sequence[int] = ()) -> Penalty | None:
        sampling = self.sampling
        shifts = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in (self._counts + Counter(draft) if draft else self._counts).items():
                shifts[token] = shifts.get(token, 0) - sampling.presence_penalty - sampling.frequency_penalty * count
        if sampling.repetition_penalty == 1 and not shifts:
            return None
        return Penalty(sampling.repetition_penalty, self._seen_with(draft), shifts)

    def _seen_with(self, token_ids: Sequence[int]) -> NDArray[np.int32]:
        if self.sampling.repetition_penalty == 1 or not (fresh := set(token_ids) - self._seen):
            return self._seen_ids
        return np.append(self._seen_ids, np.fromiter(fresh, np.int32))

    def banned(self, logits: Tensor, row: int, draft: Sequence[int] = ()) -> TokenMask | None:
        banned = self._guide.banned(lambda: int(logits[row].argmax())) if self._guide else None
        return self._filter.narrowed(banned, logits.shape[1], len(draft)) if self._filter else banned

    def draw(self, draft: Sequence[int] = ()) -> Draw:
        sampling = self.sampling
        temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0.0
        uniform = sampling.uniform(self.generated + len(draft))
        return Draw(temperature, sampling.top_k, sampling.top_p, sampling.min_p, uniform)

    def accept(self, token_id: int) -> FinishReason | None:
        self.generated += 1
        self._counts[token_id] += 1
        self._seen_ids = self._seen_with([token_id])
        self._seen.add(token_id)
        if self._filter:
            self._filter.accept(token_id)
        reason = self.sampling.finish_reason(token_id, self.generated)
        if not self._guide:
            return reason
        if reason == "stop":  # a request's own stop token can cut the format short
            return reason if self._guide.satisfied else "length"
        self._guide.accept(token_id)
        return "stop" if self._guide.exhausted else reason


class Pick(NamedTuple):
    token_id: int
    score: Score | None

    def checked(self) -> "Pick":
        if self.token_id == NO_TOKEN or (self.score and math.isnan(self.score.logprob)):
            raise GenerationFailed(NOT_FINITE)
        return self


def _score(logits: Tensor, token_ids: Tensor, alternatives: int) -> list[Tensor]:
    """The logprob of each row's token, and the ids and logprobs of the likeliest."""
    parts = []
    for rows, ids in zip(logits.split(_SCORED_AT_ONCE), token_ids.clamp(min=0).split(_SCORED_AT_ONCE), strict=True):
        logprobs = rows.float().log_softmax(-1).clamp_(min=LOWEST_LOGPROB)
        top = logprobs.topk(min(alternatives, logprobs.shape[1]))
        parts.append((logprobs.gather(1, ids[:, None].long())[:, 0], top.indices, top.values))
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def _read_scores(scored: Sequence[Tensor]) -> list[Score]:
    rows = zip(*(column.tolist() for column in scored), strict=True)
    return [Score(logprob, list(zip(ids, values, strict=True))) for logprob, ids, values in rows]


def score_tokens(logits: Tensor, token_ids: Sequence[int], alternatives: int) -> list[Score]:
    """Score and rank each row's token."""
    ids = torch.tensor(token_ids, dtype=torch.long, device=logits.device)
    scores = _read_scores(_score(logits, ids, alternatives))
    if any(math.isnan(score.logprob) for score in scores):
        raise GenerationFailed(NOT_FINITE)
    parts = zip(logits.split(_SCORED_AT_ONCE), ids[:, None].split(_SCORED_AT_ONCE), strict=True)
    likelier = torch.cat([(rows > rows.gather(1, own)).sum(1, dtype=torch.int32) for rows, own in parts]).tolist()
    return [Score(score.logprob, score.top, count + 1) for score, count in zip(scores, likelier, strict=True)]


class Picking(NamedTuple):
    token_ids: Tensor  # on the device
    wait: Callable[[], list[Pick]]  # they have yet to be checked


def start_picking(
    backend: Backend, logits: Tensor, samplers: Sequence[Sampler], drafts: Sequence[Sequence[int]] = ()
) -> Picking:
    """Pick a token for each row, without waiting. This changes `logits`, and leaves the samplers as they were."""
    rows = list(enumerate(zip(samplers, drafts or [()] * len(samplers), strict=True)))
    wanted = {row: s.sampling.logprobs for row, s in enumerate(samplers) if s.sampling.logprobs is not None}
    scored_rows = backend.upload(torch.tensor([*wanted])) if wanted else None
    raw = None if scored_rows is None else logits[scored_rows]
    backend.penalise(logits, {row: penalty for row, (s, draft) in rows if (penalty := s.penalty(draft))})
    backend.ban(logits, {row: mask for row, (s, draft) in rows if (mask := s.banned(logits, row, draft)) is not None})
    token_ids = backend.sample(logits, [sampler.draw(draft) for _, (sampler, draft) in rows])
    scored = [] if raw is None else _score(raw, token_ids[scored_rows], max(wanted.values()))
    downloaded = backend.download([token_ids, *scored])

    def wait() -> list[Pick]:
        picked, *scored = downloaded()
        found = zip(wanted.items(), _read_scores(scored), strict=True)
        scores = {row: Score(score.logprob, score.top[:count]) for (row, count), score in found}
        return [Pick(token_id, scores.get(row)) for row, token_id in enumerate(picked.tolist())]

    return Picking(token_ids, wait)


def sample_next(backend: Backend, logits: Tensor, sampler: Sampler) -> Pick:
    """From one row of logits, which it changes."""
    return start_picking(backend, logits[None], [sampler]).wait()[0].checked()
