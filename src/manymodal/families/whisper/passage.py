"""A stretch of a clip that fits one window. Its frames are the steps in which Whisper's timestamps count."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from manymodal.core.speech import Samples
from manymodal.media import pauses

RATE = 16_000
_FRAME = RATE // pauses.FRAMES_A_SECOND
_LOUD_SHARE = 0.1  # of the level of the loudest sounds


@dataclass(frozen=True)
class Passage:
    samples: Samples
    position: int  # in the clip
    sounding: NDArray[np.intp]

    @classmethod
    def within(cls, samples: Samples, position: int) -> Self | None:
        """Without the quiet at either end. None if there is nothing else."""
        if not len(samples) or not len(sounding := pauses.sounding_frames(samples, RATE)):
            return None
        start, end = pauses.narrowed(sounding, 0, -(-len(samples) // _FRAME))
        return cls(samples[start * _FRAME : end * _FRAME], position + start * _FRAME, sounding - start)

    @property
    def frames(self) -> int:
        return -(-len(self.samples) // _FRAME)

    @property
    def seconds(self) -> float:
        return len(self.samples) / RATE

    def time(self, frame: int) -> float:
        """In seconds from the start of the clip."""
        return (self.position + min(frame * _FRAME, len(self.samples))) * 1000 // RATE / 1000

    def bounds(self, start: int, end: int | None) -> tuple[int, int]:
        """The model's times for a segment may overshoot the audio, and take in the pauses around it."""
        end = min(end or self.frames, self.frames)
        return pauses.narrowed(self.sounding, min(start, end - 1), end)

    def sounding_seconds_from(self, frame: int) -> float:
        return int((self.sounding >= frame).sum()) / pauses.FRAMES_A_SECOND

    def loud_seconds_from(self, frame: int) -> float:
        levels = pauses.loudness(self.samples, RATE)
        loud = levels[self.sounding[self.sounding >= frame]] > _LOUD_SHARE * np.quantile(levels, 0.95)
        return int(loud.sum()) / pauses.FRAMES_A_SECOND

    def rest_from(self, frame: int) -> Self | None:
        return self.within(self.samples[frame * _FRAME :], self.position + frame * _FRAME)

    def halves(self) -> tuple[Self | None, Self | None]:
        cut = pauses.best_pause(self.samples, RATE, len(self.samples) // 3, 2 * len(self.samples) // 3)
        return self.within(self.samples[:cut], self.position), self.within(self.samples[cut:], self.position + cut)
