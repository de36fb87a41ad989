"""Tells the kernels which recurrent state and which adapter each row has. The host makes these tables for each step."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from manymodal.backends.cache import NO_STATE
from manymodal.backends.step import Step

MOST_DECODE_ROWS = 8  # of one sequence. With more it takes the kernels for prefill
ADAPTER_TILE_ROWS = 16


class StateTables(NamedTuple):
    """Entries that only pad a table are all -1."""

    rows: Tensor  # each one's index in its sequence, the state before that, and for its last row the state after it
    short: Tensor  # for each sequence that decodes: its first row, its rows, and the states before and after it
    long: Tensor  # the same for the others


class AdapterTiles(NamedTuple):
    rows: Tensor  # those that have an adapter, sorted by it
    tiles: Tensor  # each one's first place in `rows`, its places, and their adapter
    used: Tensor  # [1]: how many tiles there are, since a graph's table is padded


def cut_into_tiles(runs: NDArray[Any], size: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """A run's first two fields are its start and its length. Also gives each tile's distance from that start."""
    counts = -(-runs[:, 1] // size)
    tiles = runs.repeat(counts, axis=0)
    skipped = (np.arange(len(tiles)) - (counts.cumsum() - counts).repeat(counts)) * size
    tiles[:, 0] += skipped
    tiles[:, 1] = np.minimum(tiles[:, 1] - skipped, size)
    return tiles, skipped


def state_tables(step: Step) -> list[NDArray[Any]]:
    """The fields of `StateTables`."""
    starts = step.query_starts.numpy()
    counts = np.diff(starts)
    sequences = np.column_stack([starts[:-1], counts, step.states.numpy()])
    by_row, indices = cut_into_tiles(sequences, 1)
    written = np.where(indices == counts.repeat(counts) - 1, by_row[:, 3], NO_STATE)
    is_short = counts <= MOST_DECODE_ROWS
    return [np.column_stack([indices, by_row[:, 2], written]), sequences[is_short], sequences[~is_short]]


def adapter_tiles(adapters: NDArray[Any]) -> list[NDArray[Any]]:
    """The fields of `AdapterTiles`, from each row's adapter."""
    rows = adapters.argsort(kind="stable")[np.count_nonzero(adapters == 0) :]
    ids, firsts, counts = np.unique(adapters[rows], return_index=True, return_counts=True)
    tiles, _ = cut_into_tiles(np.column_stack([firsts, counts, ids]), ADAPTER_TILE_ROWS)
    return [rows, tiles, np.array([len(tiles)])]
