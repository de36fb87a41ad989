"""One matrix's adapters on the GPU, and the table in which the kernels look them up."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.cuda.kernels.common import SMALLEST_DOT, power_of_two
from manymodal.backends.cuda.kernels.low_rank import OUTPUT_UNIT, UPDATE_FIELDS, add_low_rank
from manymodal.backends.cuda.row_tables import AdapterTiles
from manymodal.backends.ops import LowRank

_FEWEST_ADAPTERS = 64


class AdapterTable:
    """Its launches stay the same until an adapter outgrows it, by its id, its rank or its number of updates."""

    def __init__(self, device: torch.device, dtype: torch.dtype, on_growth: Callable[[], None]) -> None:
        self._device, self._dtype, self._on_growth = device, dtype, on_growth
        self._table: Tensor | None = None
        self._most_rank = 0
        self._factors: dict[int, Sequence[LowRank]] = {}  # the table holds only their addresses

    def set(self, adapter: int, updates: Sequence[LowRank]) -> Sequence[LowRank]:
        """Returns the updates as they are kept, for the plain kernels to share."""
        kept, entries = [], []
        for first, down, up in updates:
            before, after = first % OUTPUT_UNIT, -(first + len(up)) % OUTPUT_UNIT
            down, padded = self._placed(down), self._placed(F.pad(up.T, (before, after)))
            kept.append(LowRank(first, down, padded[:, before : before + len(up)].T))
            extent = first // OUTPUT_UNIT, padded.shape[1] // OUTPUT_UNIT
            entries.append([len(down), down.data_ptr(), padded.data_ptr(), *extent])
        if kept:
            self._make_room(adapter + 1, len(kept), max(len(update.down) for update in kept))
        if self._table is not None and adapter < len(self._table):
            spare = [[0] * UPDATE_FIELDS] * (self._table.shape[1] - len(entries))
            self._table[adapter].copy_(torch.tensor(entries + spare))
        self._factors.pop(adapter, None)
        if kept:
            self._factors[adapter] = kept
        return kept

    def _placed(self, factor: Tensor) -> Tensor:
        return factor.to(self._dtype).contiguous().to(self._device, copy=True)

    def _make_room(self, adapters: int, updates: int, rank: int) -> None:
        old = self._table
        had = (0, 0) if old is None else old.shape[:2]
        if adapters > had[0] or updates > had[1] or rank > self._most_rank:
            shape = max(power_of_two(adapters, _FEWEST_ADAPTERS), had[0]), max(updates, had[1]), UPDATE_FIELDS
            table = torch.zeros(shape, dtype=torch.int64, device=self._device)
            if old is not None:
                table[: had[0], : had[1]] = old
            self._table, self._most_rank = table, max(power_of_two(rank, SMALLEST_DOT), self._most_rank)
            self._on_growth()

    def add_to(self, y: Tensor, x: Tensor, tiles: AdapterTiles) -> None:
        if self._table is not None:
            add_low_rank(x, y, tiles, self._table, self._most_rank)
