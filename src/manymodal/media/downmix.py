"""Mixes channels into one, so that none cancels another."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from manymodal.core.speech import Samples

_HOPS_A_SECOND = 16
_BAND_BINS = 32  # about 250 Hz
_SMOOTHING_HOPS = 5  # with fewer, unrelated sounds would seem opposed by chance
_OPPOSED = 0.5  # the share of two signals' power that adding them would lose


def downmix(channels: Samples, rate: int) -> Samples:
    """The mean of [channel, sample]. Where a channel opposes those before it, it is first turned over.

    That is judged for each moment and band, since a reversed microphone may share its channels with other sound.
    """
    mean = channels.mean(axis=0)
    if (channels[1:] == channels[0]).all():
        return mean
    hop = 1 << round(np.log2(rate / _HOPS_A_SECOND))
    total = _spectra(channels[0], hop)
    change = np.zeros_like(total)
    for channel in channels[1:]:
        spectra = _spectra(channel, hop)
        lost = -2 * _in_bands((total * spectra.conj()).real)
        if (is_opposed := lost > _OPPOSED * _in_bands(np.abs(total) ** 2 + np.abs(spectra) ** 2)).any():
            turned = spectra * np.pad(is_opposed.repeat(_BAND_BINS, axis=1), [(0, 0), (0, 1)], "edge")
            change -= 2 * turned
            total -= 2 * turned
        total += spectra
    if not change.any():
        return mean
    halves = np.fft.irfft(change) * _window(hop)
    return mean + (halves[:-1, hop:] + halves[1:, :hop]).ravel()[: len(mean)] / len(channels)


def _window(hop: int) -> Samples:
    """Applied twice, and overlapped by half, it sums to one."""
    return np.sin(np.pi * np.arange(2 * hop, dtype=np.float32) / (2 * hop))


def _spectra(samples: Samples, hop: int) -> NDArray[np.complexfloating]:
    padded = np.pad(samples, (hop, hop + -len(samples) % hop), "reflect")
    return np.fft.rfft(sliding_window_view(padded, 2 * hop)[::hop] * _window(hop))


def _in_bands(power: NDArray[np.floating]) -> NDArray[np.floating]:
    bands = np.add.reduceat(power, range(0, power.shape[1] - 1, _BAND_BINS), axis=1)
    padded = np.pad(bands, [(_SMOOTHING_HOPS // 2,) * 2, (0, 0)])
    return sliding_window_view(padded, _SMOOTHING_HOPS, axis=0).sum(axis=2)
