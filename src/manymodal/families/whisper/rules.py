"""Which tokens Whisper may write next: text, in segments that each lie between two timestamps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class TimestampRules:
    end: int  # text lies below this id, and control tokens between it and the timestamps
    first_timestamp: int
    no_speech: int
    suppressed: Tensor
    latest_start: int  # in timestamp steps

    def apply(self, logits: Tensor, written: Sequence[int]) -> None:
        """Sets the logits of all others to minus infinity."""
        first = self.first_timestamp
        logits[self.suppressed] = -math.inf
        logits[self.end + 1 : first] = -math.inf
        if not written:
            logits[:first] = -math.inf
            logits[first + self.latest_start + 1 :] = -math.inf
            return
        after_timestamp = written[-1] >= first
        if after_timestamp and (len(written) == 1 or written[-2] >= first):  # a segment has just opened
            logits[first:] = -math.inf
            return
        if after_timestamp:  # one has just closed, and the next may open at the same time
            logits[: self.end] = -math.inf
        latest = next(token_id for token_id in reversed(written) if token_id >= first)
        logits[first : latest + (not after_timestamp)] = -math.inf
        # The odds of "a timestamp" are spread over many tokens, of which none might win alone.
        if logits[first:].logsumexp(0) > logits[: self.end + 1].max():
            logits[:first] = -math.inf
