"""Guesses a sequence's next tokens from where its last few occurred before. The model then checks them in one step."""

import sys
from bisect import bisect_right
from collections.abc import Sequence

# How often a repeat of each length is taken to go on, until the sequence itself shows otherwise.
_FIRST_ESTIMATES = {2: 0.15, 3: 0.25, 4: 0.35, 6: 0.55, 10: 0.75, 16: 0.85, 32: 0.9}
_LENGTHS = list(_FIRST_ESTIMATES)
_LEARNING_RATE = 0.15


class NgramProposer:
    """Guesses are scored whether or not they were worth checking, so backing off and coming back cost no steps.

    Only tokens decide, never a clock, so that a request with a seed takes the same steps each time.
    """

    def __init__(self, final_length: int, least_chance: float) -> None:
        self._final_length = final_length
        self._least_chance = least_chance
        self._chances = list(_FIRST_ESTIMATES.values())
        self._text = ""  # a character for each token, because strings can be searched quickly without an index
        self._guess: Sequence[int] = ()
        self._repeated = 0

    def propose(self, tokens: Sequence[int], most: int) -> Sequence[int]:
        """Those of the next `most` tokens that are likely enough to be worth a row in the batch."""
        fresh = tokens[len(self._text) :]
        self._learn(fresh)
        self._text += "".join([chr(token % sys.maxunicode) for token in fresh])
        self._repeated, follows = self._longest_repeat()
        self._guess = tokens[follows : follows + min(most, self._final_length - len(tokens) - 1)]
        chance = 1.0
        for index in range(len(self._guess)):
            chance *= self._chances[self._kind(index)]
            if chance < self._least_chance:
                return self._guess[:index]
        return self._guess

    def _kind(self, index: int) -> int:
        return bisect_right(_LENGTHS, self._repeated + index) - 1

    def _learn(self, fresh: Sequence[int]) -> None:
        for index, (guessed, actual) in enumerate(zip(self._guess, fresh, strict=False)):
            kind = self._kind(index)
            self._chances[kind] += _LEARNING_RATE * ((guessed == actual) - self._chances[kind])
            if guessed != actual:
                break

    def _longest_repeat(self) -> tuple[int, int]:
        """Its length, and where the text went on after its latest occurrence."""
        text, found = self._text, (0, len(self._text))
        end = len(text) - 1
        for length in _LENGTHS:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end = start + length
            found = length, end
        return found
