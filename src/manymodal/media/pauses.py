"""Finds the silences in a recording, so that it can be cut between words."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from manymodal.core.speech import Samples

FRAMES_A_SECOND = 50
_SILENCE = 1e-4  # 80 dB below full scale
_PAUSE_FRAMES = 15
_MARGIN_FRAMES = 15
_BAND_STARTS = (2, 16, 32, 56, 88)  # in steps of 50 Hz
_SMOOTHING_FRAMES = 7
_ABOVE_THE_FLOOR = 3.5  # in power: more than hiss ever strays, and less than speech that can be made out
_SHORTEST_TAIL_SECONDS = 3


def _frames(samples: Samples, rate: int) -> Samples:
    size = rate // FRAMES_A_SECOND
    return np.pad(samples, (0, -len(samples) % size), "edge").reshape(-1, size)


def loudness(samples: Samples, rate: int) -> NDArray[np.float32]:
    """Each frame's deviation from its own mean, so a constant offset counts as silence."""
    return _frames(samples, rate).std(axis=1)


def sounding_frames(samples: Samples, rate: int) -> NDArray[np.intp]:
    """The frames that are neither silent nor only the recording's steady hiss or hum."""
    frames = _frames(samples, rate)
    is_sounding = frames.std(axis=1) > _SILENCE
    if len(frames) >= FRAMES_A_SECOND:  # anything shorter may be one held vowel
        power = np.abs(np.fft.rfft(frames * np.hanning(frames.shape[1]))) ** 2
        bands = np.add.reduceat(power, _BAND_STARTS, axis=1)
        padded = np.pad(bands, [(_SMOOTHING_FRAMES // 2,) * 2, (0, 0)], "reflect")
        smoothed = sliding_window_view(padded, _SMOOTHING_FRAMES, axis=0).mean(axis=2)
        is_sounding &= (smoothed > _ABOVE_THE_FLOOR * np.quantile(smoothed, 0.1, axis=0)).any(axis=1)
    return np.flatnonzero(is_sounding)


def narrowed(sounding: NDArray[np.intp], start: int, end: int) -> tuple[int, int]:
    """A run of frames, less all but a margin of the quiet at either end. One that is all quiet stays as it is."""
    inside = sounding[(sounding >= start) & (sounding < end)]
    if not len(inside):
        return start, end
    return max(start, int(inside[0]) - _MARGIN_FRAMES), min(end, int(inside[-1]) + 1 + _MARGIN_FRAMES)


def best_pause(samples: Samples, rate: int, start: int, end: int) -> int:
    """The middle of the quietest stretch between two places. Of equally quiet ones, the last."""
    levels = np.maximum(loudness(samples[start:end], rate), _SILENCE).astype(np.float64)
    stretches = np.convolve(levels, np.hanning(_PAUSE_FRAMES + 2)[1:-1], "valid")
    frame = int(np.flatnonzero(stretches <= 1.01 * stretches.min())[-1]) + _PAUSE_FRAMES // 2
    return start + frame * (rate // FRAMES_A_SECOND)


def cut_at_pauses(pieces: Iterable[Samples], rate: int, longest: int) -> Iterator[Samples]:
    """All the samples, in runs of at most `longest`. No scrap is left for the end, where it would lack context."""
    held, tail = np.empty(0, np.float32), _SHORTEST_TAIL_SECONDS * rate
    for piece in pieces:
        held = np.concatenate([held, piece])
        while len(held) >= longest + tail:
            cut = best_pause(held, rate, 2 * longest // 3, longest)
            yield held[:cut]
            held = held[cut:]
    if len(held) > longest:
        cut = best_pause(held, rate, 2 * longest // 3, len(held) - tail)
        yield held[:cut]
        held = held[cut:]
    yield held
