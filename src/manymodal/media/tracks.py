"""Chooses among a file's audio tracks, which may be copies of one sound, silent, or different sounds."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from manymodal.core.speech import Samples
from manymodal.media.unusable import Unusable

RATE = 8000
_BLOCK = 4096
_BANDS = 64
_SILENCE = 1e-3  # 60 dB below full scale
_ALIKE = 0.95

Outline = NDArray[np.float32]


def outline(pieces: Iterable[Samples]) -> Outline:
    """How strong each band is in each half second. It is empty for silence."""
    held, rows, is_silent = np.empty(0, np.float32), [], True
    for piece in pieces:
        is_silent = is_silent and not np.abs(piece).max(initial=0) > _SILENCE
        blocks, held = np.split(held := np.concatenate([held, piece]), [len(held) - len(held) % _BLOCK])
        rows.append(_strengths(blocks))
    rows.append(_strengths(np.pad(held, (0, _BLOCK - len(held)))))
    return np.empty(0, np.float32) if is_silent else np.concatenate(rows)


def _strengths(blocks: Samples) -> Outline:
    spectra = np.fft.rfft(blocks.reshape(-1, _BLOCK))[:, 1:]
    return np.linalg.norm(spectra.reshape(-1, _BLOCK // 2 // _BANDS), axis=1)


def choose_track(outlines: Mapping[int, Outline]) -> int:
    """Different sounds may be dubs, which mixing would garble, or speakers, of whom none may be left out."""
    first, *others = [index for index, found in outlines.items() if len(found)] or [min(outlines)]
    if any(_likeness(outlines[first], outlines[other]) < _ALIKE for other in others):
        raise Unusable(
            f"the file has {1 + len(others)} audio tracks that differ. Send one of them, or mix them into one"
        )
    return first


def _likeness(first: Outline, second: Outline) -> float:
    return float(first[: len(second)] @ second[: len(first)] / np.linalg.norm(first) / np.linalg.norm(second))
