"""Runs a small model over the same text as the served one, with a cache of its own."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F

from manymodal.backends.cache import Window, blocks_for
from manymodal.backends.step import Segment, StepBuffers
from manymodal.core.prompt import Prompt
from manymodal.engines.batched.cache import PagedCache
from manymodal.engines.batched.scheduler import StepLimits
from manymodal.engines.batched.sequence import Sequence
from manymodal.engines.sampler import Sampler
from manymodal.layers.model import Model


class Guess(NamedTuple):
    token_id: int
    confidence: float


class Follower:
    """A sequence as the draft model reads it: with no media, and no token that it lacks."""

    def __init__(self, leader: Sequence, sampler: Sampler, vocabulary: int) -> None:
        self.sampler = sampler
        self.guesses: list[Guess] = []  # after its tokens; all but the last have been run
        self._leader, self._vocabulary, self._seen = leader, vocabulary, len(leader.tokens)
        media = {position for span in leader.media for position in range(span.start, span.end)}
        text = [token for index, token in enumerate(leader.tokens) if index not in media and token < vocabulary]
        self.sequence = Sequence(Prompt(text), cache_salt=sampler.sampling.cache_salt)

    @property
    def draft(self) -> list[int]:
        return [guess.token_id for guess in self.guesses]

    def catch_up(self) -> list[tuple[Guess, bool]]:
        """Takes the leader's new tokens. Returns whether each guess was right, as far as the first that was not."""
        fresh, self._seen = self._leader.tokens[self._seen :], len(self._leader.tokens)
        self.sequence.tokens += [token for token in fresh if token < self._vocabulary]
        outcomes = []
        for guess, actual in zip(self.guesses, fresh, strict=False):
            outcomes.append((guess, guess.token_id == actual))
            if guess.token_id != actual:
                break
        return outcomes


class DraftModel:
    def __init__(
        self,
        model: Model,
        *,
        blocks: Mapping[Window | None, int],
        limits: StepLimits,
        context_length: int,
        vocabulary: int,
        served_vocabulary: int,
    ) -> None:
        self.model, self._blocks, self._context_length = model, blocks, context_length
        self._vocabulary, self._served_vocabulary = vocabulary, served_vocabulary
        self._buffers = StepBuffers(limits.rows, limits.sequences, blocks_for(context_length), blocks)
        model.allocate(limits.rows, blocks)
        if limits.graph_rows:
            model.capture(limits.graph_rows, context_length)
        self.reset()

    def reset(self) -> None:
        self.cache = PagedCache(self._blocks)
        self.followers: dict[Sequence, Follower] = {}

    def forget(self, leader: Sequence) -> None:
        if follower := self.followers.pop(leader, None):
            self.cache.release(follower.sequence)

    def follow(self, leader: Sequence, sampler: Sampler) -> tuple[Follower, list[tuple[Guess, bool]]]:
        """Brings its follower's tokens up to date, and tells how the last guesses turned out. This runs nothing."""
        if leader not in self.followers:
            self.followers[leader] = Follower(leader, sampler, self._vocabulary)
        follower = self.followers[leader]
        sequence, outcomes = follower.sequence, follower.catch_up()
        if follower.guesses:  # only now is it known which of the keys that they left are worth keeping
            kept = min(sum(is_right for _, is_right in outcomes), len(follower.guesses) - 1)
            self.cache.commit(sequence, min(sequence.computed + 1 + kept, len(sequence.tokens) - 1))
            follower.guesses = []
        return follower, outcomes

    def admit(self, follower: Follower) -> bool:
        """Whether there is room for it. If so, it skips what is cached."""
        sequence = follower.sequence
        if 0 < len(sequence.tokens) < self._context_length and self.cache.spare_blocks(self._holders(sequence)) >= 0:
            self.cache.reuse_prefix(sequence)
            return True
        self.cache.release(sequence)
        return False

    def read_ahead(self, follower: Follower, most: int) -> None:
        """Runs up to so many of the tokens that it is behind by, short of the last."""
        sequence = follower.sequence
        end = min(sequence.computed + most, len(sequence.tokens) - 1, self._reach(sequence))
        if end > sequence.computed:
            self.cache.extend(sequence, end)
            segment = Segment(sequence.computed, end - sequence.computed, sequence.block_tables)
            with self.model.backend.running_steps():
                self.model.forward(self._buffers.fill([segment], tokens=sequence.tokens[sequence.computed : end]))
            self.cache.commit(sequence, end)

    def wait(self) -> None:
        with self.model.backend.running_steps():
            self.model.backend.download([])()

    def make_room(self, follower: Follower) -> bool:
        """For one more guess, if it can."""
        sequence = follower.sequence
        if (end := len(sequence.tokens) + len(follower.guesses)) > min(self._reach(sequence), self._context_length):
            return False
        self.cache.extend(sequence, end)
        return True

    def guess(self, followers: list[Follower]) -> None:
        """Adds a guess to each. Its draw has the served model's random number, so that sampled guesses hit too."""
        segments, tokens, last_rows = [], [], []
        for follower in followers:
            sequence, draft = follower.sequence, follower.draft
            rows = draft[-1:] or sequence.tokens[sequence.computed :]
            segments.append(Segment(len(sequence.tokens) + len(draft) - len(rows), len(rows), sequence.block_tables))
            tokens += rows
            last_rows.append(len(tokens) - 1)
        with self.model.backend.running_steps():
            logits = self.model.forward(self._buffers.fill(segments, tokens=tokens, logit_rows=last_rows))
            guesses = self._draw(logits, followers)
        for follower, guess in zip(followers, guesses, strict=True):
            if not follower.guesses:
                self.cache.commit(follower.sequence, len(follower.sequence.tokens) - 1)
            follower.guesses.append(guess)

    def _draw(self, logits: torch.Tensor, followers: list[Follower]) -> list[Guess]:
        backend = self.model.backend
        if surplus := logits.shape[1] - self._served_vocabulary:
            logits = F.pad(logits, (0, -surplus), value=-torch.inf)
        penalties = (follower.sampler.penalty(follower.draft) for follower in followers)
        backend.penalise(logits, {row: penalty for row, penalty in enumerate(penalties) if penalty})
        token_ids = backend.sample(logits, [follower.sampler.draw(follower.draft) for follower in followers])
        token_ids = token_ids.clamp(min=0)  # a row with no token gets a wrong guess
        confidences = logits.softmax(-1).gather(1, token_ids[:, None].long())[:, 0].nan_to_num()
        drawn, sure = backend.download([token_ids, confidences])()
        return list(map(Guess, drawn.tolist(), sure.tolist()))

    def _holders(self, sequence: Sequence) -> set[Sequence]:
        others = (follower.sequence for follower in self.followers.values())
        return {sequence, *(other for other in others if other.computed)}

    def _reach(self, sequence: Sequence) -> int:
        return self.cache.reach(sequence, self._holders(sequence))
