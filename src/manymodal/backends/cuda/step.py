"""A step as the kernels take it: everything in one run of int32 words, which one copy puts on the device."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manymodal.backends.cache import BLOCK_TOKENS, Window
from manymodal.backends.cuda.row_tables import (
    MOST_DECODE_ROWS,
    AdapterTiles,
    StateTables,
    adapter_tiles,
    cut_into_tiles,
    state_tables,
)
from manymodal.backends.cuda.runtime import upload
from manymodal.backends.rope import Rope, Rotation
from manymodal.backends.step import Step

# A tile is consecutive rows of one sequence: its first row, its rows, the tokens before it, the sequence's length, and
# the sequence's first entry in the block table.
TILE_FIELDS = 5
TILE_ROWS = 128

_ALIGNMENT = 4  # words, or Triton would compile each kernel again for each misaligned argument
_HOST = torch.device("cpu")


class Needs(NamedTuple):
    """What a program's layers take from a step."""

    windows: tuple[Window | None, ...]
    ropes: tuple[Rope, ...] = ()
    states: bool = False


class PrefillSpan(NamedTuple):
    """Where a sequence is among the prefill tiles, and in the block table."""

    tiles: range
    entries: range


@dataclass(frozen=True)
class DeviceStep:
    tokens: Tensor
    logit_rows: Tensor
    decode_tiles: Tensor  # one for each of the first rows
    prefill_tiles: Tensor  # for the other rows
    prefill_spans: Sequence[PrefillSpan]
    slots: Mapping[Window | None, Tensor]
    tables: Mapping[Window | None, Tensor]  # the sequences' blocks, end to end
    rotations: Mapping[Rope, Rotation]
    rows_seen_ahead: Tensor | None
    states: StateTables | None
    adapters: AdapterTiles | None
    logit_adapters: AdapterTiles | None  # for the rows that `keep_logit_rows` leaves


class Words:
    """Groups of arrays, laid end to end."""

    def __init__(self) -> None:
        self._arrays: list[tuple[Hashable, NDArray[Any], tuple[int, ...], int]] = []
        self.starts = [0]

    def add(self, group: Hashable, values: NDArray[Any], length: int | None = None, padding: int = 0) -> None:
        shape = (len(values) if length is None else length, *values.shape[1:])
        self._arrays.append((group, values, shape, padding))
        self.starts.append(self.starts[-1] + -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT)

    def joined(self) -> Tensor:
        words = np.empty(self.starts[-1], np.int32)
        for (_, values, _, padding), start, end in zip(self._arrays, self.starts, self.starts[1:], strict=False):
            words[start : start + values.size] = values.ravel()
            words[start + values.size : end] = padding
        return torch.from_numpy(words)

    def views(self, words: Tensor) -> dict[Hashable, list[Tensor]]:
        groups: dict[Hashable, list[Tensor]] = {}
        for (group, _, shape, _), start in zip(self._arrays, self.starts, strict=False):
            groups.setdefault(group, []).append(words[start : start + math.prod(shape)].view(shape))
        return groups


def _attention_tiles(sequences: NDArray[Any], size: int) -> NDArray[Any]:
    """Cuts up whole sequences, which have the fields of a tile."""
    tiles, skipped = cut_into_tiles(sequences, size)
    tiles[:, 2] += skipped
    return tiles


class PackedStep:
    """With `padded_rows` every row is a decode row, and only the block tables, which come last, vary in size."""

    def __init__(self, step: Step, needs: Needs, padded_rows: int | None = None) -> None:
        self._step, self._needs, self._words = step, needs, Words()
        add = self._words.add
        add("tokens", np.zeros(len(step.tokens)) if step.tokens.device != _HOST else step.tokens.numpy(), padded_rows)
        add("tokens", step.logit_rows.numpy(), padded_rows)
        for rope in needs.ropes:
            for angles in rope.on_host(step):
                add(rope, angles.view(np.int32), padded_rows)
        if needs.states:
            lengths = padded_rows, padded_rows, padded_rows and padded_rows // (MOST_DECODE_ROWS + 1)
            for table, length in zip(state_tables(step), lengths, strict=True):
                add("states", table, length, -1)
        if step.row_adapters is not None:
            ids = step.row_adapters.numpy()
            for group, own in ("adapters", ids), ("logit adapters", ids[step.logit_rows.numpy()]):
                for table, length in zip(adapter_tiles(own), (padded_rows, padded_rows, 1), strict=True):
                    add(group, table, length)
        self._add_for_attention(padded_rows)

    def _add_for_attention(self, padded_rows: int | None) -> None:
        step, windows, add = self._step, self._needs.windows, self._words.add
        starts, lengths = step.query_starts.numpy(), step.lengths.numpy()
        rows, blocks = np.diff(starts), -(-lengths // BLOCK_TOKENS)
        sequences = np.stack([starts[:-1], rows, lengths - rows, lengths, blocks.cumsum() - blocks], axis=1)
        is_decode = (rows <= MOST_DECODE_ROWS) & (rows < lengths)
        if step.media and step.rows_seen_ahead is not None:
            add("ahead", ahead := step.rows_seen_ahead.numpy())
            is_decode &= np.add.reduceat(ahead, starts[:-1]) == 0
        decoding = len(rows) if padded_rows else int(np.logical_and.accumulate(is_decode).sum())

        self._spans, tile = [], 0
        for _, count, _, length, entry in sequences[decoding:].tolist():
            tiles = range(tile, tile := tile + -(-count // TILE_ROWS))
            self._spans.append(PrefillSpan(tiles, range(entry, entry + -(-length // BLOCK_TOKENS))))

        add("tiles", _attention_tiles(sequences[:decoding], 1), padded_rows)
        add("tiles", _attention_tiles(sequences[decoding:], TILE_ROWS))
        for window in windows:
            add("slots", step.slots[window].numpy(), padded_rows, -1)
        is_used = np.arange(blocks.max()) < blocks[:, None]
        add("tables", np.array([step.block_tables[w].numpy()[:, : blocks.max()][is_used] for w in windows]).T)

    def __len__(self) -> int:
        return self._words.starts[-1]

    def send(self, device: torch.device, into: Tensor | None = None) -> Tensor:
        words = upload(self._words.joined(), device, None if into is None else into[: len(self)])
        if (tokens := self._step.tokens).device == device != _HOST:  # the step before is still picking them
            words[: len(tokens)] = tokens
        return words

    def view(self, words: Tensor) -> DeviceStep:
        views, (windows, ropes, _) = self._words.views(words), self._needs
        (tokens, logit_rows), (decode_tiles, prefill_tiles) = views["tokens"], views["tiles"]
        interleaved = words[self._words.starts[-2] :]
        adapters, logit_adapters = (
            AdapterTiles(*views[group]) if group in views else None for group in ("adapters", "logit adapters")
        )
        return DeviceStep(
            tokens,
            logit_rows,
            decode_tiles,
            prefill_tiles,
            self._spans,
            dict(zip(windows, views.get("slots", ()), strict=True)),
            {window: interleaved[index :: len(windows)] for index, window in enumerate(windows)},
            {rope: Rotation(*(x.view(torch.float32) for x in views[rope])) for rope in ropes},
            views["ahead"][0] if "ahead" in views else None,
            StateTables(*views["states"]) if "states" in views else None,
            adapters,
            logit_adapters,
        )

    def on(self, device: torch.device) -> DeviceStep:
        return self.view(self.send(device))


def adapter_tiles_on(device: torch.device, adapters: NDArray[Any]) -> AdapterTiles:
    """For a product outside any program."""
    words = Words()
    for table in adapter_tiles(adapters):
        words.add("adapters", table)
    return AdapterTiles(*words.views(upload(words.joined(), device))["adapters"])
