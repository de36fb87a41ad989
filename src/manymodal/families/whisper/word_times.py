"""Times the words of a transcript by where the decoder looked in the audio as it wrote them."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from manymodal.tokenizing.tokenizer import utf8_stream

_SMOOTHING = 7


def group_words(pieces: Sequence[bytes], *, spaced: bool) -> list[tuple[int, str]]:
    """Each word, with the index of its first token. In a script without spaces, a token is a word."""
    words: list[tuple[int, str]] = []
    stream, first = utf8_stream(), 0
    for index, piece in enumerate(pieces):
        if not (text := stream.decode(piece, final=index == len(pieces) - 1)):
            continue
        opens_word = text[0].isspace() if spaced else any(map(str.isalnum, text))
        if words and not (opens_word and words[-1][1].strip()):
            words[-1] = (words[-1][0], words[-1][1] + text)
        else:
            words.append((first, text))
        first = index + 1
    return [(first, text.strip()) for first, text in words if text.strip()]


def token_starts(scores: NDArray[np.float32]) -> list[int]:
    """The audio position at which each token begins. `scores` is attention before softmax: [token, head, position]."""
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    weights = (weights - weights.mean(axis=0)) / (weights.std(axis=0) + 1e-12)
    padded = np.pad(weights, [(0, 0), (0, 0), (_SMOOTHING // 2, _SMOOTHING // 2)], "edge")
    return _cheapest_path(-np.median(sliding_window_view(padded, _SMOOTHING, axis=2), axis=3).mean(axis=1))


def _cheapest_path(costs: NDArray[np.float32]) -> list[int]:
    """Dynamic time warping from corner to corner. Gives the column at which the path enters each row."""
    totals = np.full((len(costs) + 1, costs.shape[1] + 1), np.inf)
    totals[0, 0] = 0
    for row, cost in enumerate(costs):
        entering, running = np.minimum(totals[row, :-1], totals[row, 1:]), np.cumsum(cost, dtype=np.float64)
        totals[row + 1, 1:] = running + np.minimum.accumulate(entering - running + cost)
    starts = [0] * len(costs)
    row, column = costs.shape
    while row:
        starts[row - 1] = column - 1
        row, column = min((row - 1, column - 1), (row - 1, column), (row, column - 1), key=totals.__getitem__)
    return starts
