"""Learns what a draft model's guesses are worth, and what they cost. Numbers only."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from statistics import median_low

import numpy as np

# How often a guess is right, by the probability that the draft model gave it, until replies show otherwise.
_FIRST_ESTIMATES = {0.0: 0.2, 0.2: 0.35, 0.35: 0.5, 0.5: 0.65, 0.7: 0.8, 0.9: 0.95}
_CONFIDENCES = list(_FIRST_ESTIMATES)
_LEARNING_RATE = 0.04
_SHORTEST_REST, _LONGEST_REST = 4, 128  # steps
_FIRST_ROW_COST = 0.04  # of a step
_STEADYING = 0.2  # a variance of rows: where steps vary less than this, the cost of a row returns to the first guess
_SLOWEST = 4  # times the usual: a step that took longer was held up by something else


class Acceptance:
    """For one kind of request."""

    def __init__(self) -> None:
        self.usual = 0.6
        self._chances = list(_FIRST_ESTIMATES.values())
        self._rest, self._rested = 0, 0

    def chance(self, confidence: float) -> float:
        return self._chances[bisect_right(_CONFIDENCES, confidence) - 1]

    def learn(self, confidence: float, was_right: bool) -> None:
        kind = bisect_right(_CONFIDENCES, confidence) - 1
        self._chances[kind] += _LEARNING_RATE * (was_right - self._chances[kind])
        self.usual += _LEARNING_RATE * (was_right - self.usual)

    def goes_ahead(self, *, pays: bool) -> bool:
        """Called once a step. What does not pay is still tried, ever more seldom, in case it does again."""
        self._rested += 1
        if not pays and self._rested <= self._rest:
            return False
        self._rest = 0 if pays else min(max(2 * self._rest, _SHORTEST_REST), _LONGEST_REST)
        self._rested = 0
        return True


class Costs:
    """In seconds, from recent steps that had only streams."""

    def __init__(self) -> None:
        self._passes: deque[float] = deque(maxlen=9)
        self._sums = np.zeros(7)
        self._step = self._token = self.row = self.guess = 0.0

    def token(self, streams: int) -> float:
        """What one takes at the present rate, and so what a right guess saves."""
        return self._token / streams

    def record_pass(self, seconds: float) -> None:
        self._passes.append(seconds)
        self.guess = median_low(self._passes)

    def record_step(self, rows: int, seconds: float, drafting_seconds: float, tokens: Sequence[int]) -> None:
        """`tokens` has what each stream gained."""
        seconds = min(seconds, _SLOWEST * self._step or seconds)
        sample = [1, rows, rows**2, seconds, rows * seconds, drafting_seconds, sum(tokens) / len(tokens)]
        self._sums = (1 - _LEARNING_RATE) * self._sums + sample
        _, mean_rows, squares, self._step, products, drafting, gained = (self._sums / self._sums[0]).tolist()
        self._token = (self._step + drafting) / gained
        covariance, variance = products - mean_rows * self._step, squares - mean_rows**2
        self.row = max(covariance + _STEADYING * _FIRST_ROW_COST * self._step, 0) / (variance + _STEADYING)
