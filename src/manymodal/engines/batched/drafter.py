"""Decides, step by step, how far a draft model guesses ahead for each stream."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from manymodal.engines.batched.draft_model import DraftModel, Follower
from manymodal.engines.batched.draft_policy import Acceptance, Costs
from manymodal.engines.batched.scheduler import Chunk, StepLimits
from manymodal.engines.batched.sequence import Sequence
from manymodal.engines.sampler import Sampler

log = logging.getLogger(__name__)

_LONG_LOOKUP = 3  # a guess of so many tokens from the text itself is free, and likelier than the draft model's
_READ_PER_TOKEN_LEFT = 16  # a draft model that is further behind would not earn its prefill back


def _is_stream(chunk: Chunk) -> bool:
    return chunk.sequence.prompt_length <= chunk.start and chunk.sequence.pending == 1


@dataclass
class _Stream:
    leader: Sequence
    follower: Follower
    acceptance: Acceptance
    most: int
    chance: float = 1.0  # that all its guesses so far are right
    worth_checking: int = 0

    def goes_on(self, cost: float, saved: float) -> bool:
        return len(self.follower.guesses) < self.most and self.chance * self.acceptance.usual * saved >= cost


class Drafter:
    def __init__(self, model: DraftModel, limits: StepLimits, clock: Callable[[], float] = time.perf_counter) -> None:
        """`limits` are the served model's."""
        self.model, self._limits, self._clock = model, limits, clock
        self._costs = Costs()
        self._acceptances: defaultdict[object, Acceptance] = defaultdict(Acceptance)
        self._lengths: dict[Sequence, int] = {}  # before the step that is being timed
        self._began = self._guessing_seconds = 0.0
        self._has_failed = False

    def propose(self, chunks: list[Chunk], samplers: Mapping[Sequence, Sampler]) -> dict[Sequence, list[int]]:
        """Drafts to take the place of prompt lookup's. Beside a prompt or in a crowd, it does nothing."""
        self._lengths = {}
        share = self._limits.rows_with_drafts // len(chunks) - 1
        if share < 1 or not all(map(_is_stream, chunks)):
            return {}
        try:
            streams = [self._stream(chunk, samplers[chunk.sequence], share, len(chunks)) for chunk in chunks]
            drafts = self._guess(list(filter(None, streams)), len(chunks))
        except Exception:  # no reply depends on it
            log.log(logging.DEBUG if self._has_failed else logging.ERROR, "The draft model failed.", exc_info=True)
            self._has_failed = True
            self.model.reset()
            return {}
        self._lengths = {chunk.sequence: len(chunk.sequence.tokens) for chunk in chunks}
        self._began = self._clock()
        return drafts

    def record(self, chunks: list[Chunk]) -> None:
        """After the step that `propose` was asked about."""
        gained = [len(sequence.tokens) - length for sequence, length in self._lengths.items()]
        if gained and all(gained):
            rows = sum(chunk.rows for chunk in chunks)
            self._costs.record_step(rows, self._clock() - self._began, self._guessing_seconds, gained)
        self._lengths = {}

    def _stream(self, chunk: Chunk, sampler: Sampler, share: int, streams: int) -> _Stream | None:
        """If it is to have guesses in this step."""
        leader, sampling, model, costs = chunk.sequence, sampler.sampling, self.model, self._costs
        acceptance = self._acceptances[sampling.temperature > 0, sampling.constraint is None, leader.adapter_id]
        follower, outcomes = model.follow(leader, sampler)
        for guess, was_right in outcomes:
            acceptance.learn(guess.confidence, was_right)
        left = sampling.max_tokens - sampler.generated - 1
        if min(share, left, _LONG_LOOKUP) <= len(chunk.draft) or not model.admit(follower):
            return None
        if follower.sequence.pending > _READ_PER_TOKEN_LEFT * left:
            return None
        if not acceptance.goes_ahead(pays=acceptance.usual * costs.token(streams) >= costs.guess / streams + costs.row):
            return None
        if follower.sequence.pending > self._limits.rows_with_drafts:
            model.read_ahead(follower, self._limits.prefill_tokens_beside_streams)
        is_ready = follower.sequence.pending <= self._limits.rows_with_drafts
        return _Stream(leader, follower, acceptance, min(share, left)) if is_ready else None

    def _guess(self, streams: list[_Stream], running: int) -> dict[Sequence, list[int]]:
        """Goes on while the time that the next guesses are expected to save is more than they take."""
        model, costs, going = self.model, self._costs, streams
        saved, self._guessing_seconds = costs.token(running), 0.0
        if streams:
            model.wait()  # or a step that was run ahead would count as the draft model's time
        while going := [stream for stream in going if model.make_room(stream.follower)]:
            began = self._clock()
            model.guess([stream.follower for stream in going])
            costs.record_pass(self._clock() - began)
            self._guessing_seconds += costs.guess
            for stream in going:
                stream.chance *= stream.acceptance.chance(stream.follower.guesses[-1].confidence)
                stream.worth_checking += stream.chance * saved >= costs.row
            next_cost = costs.guess / len(going) + costs.row
            going = [stream for stream in going if stream.goes_on(next_cost, saved)]
        return {s.leader: s.follower.draft[: s.worth_checking] for s in streams if s.worth_checking}
