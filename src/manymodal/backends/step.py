"""One batch as flat tensors. They lie in fixed buffers on the host, and a backend moves what it needs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from manymodal.backends.cache import BLOCK_TOKENS, NO_STATE, Window, blocks_for


class Segment(NamedTuple):
    """Consecutive rows of a batch that continue one sequence."""

    past: int
    rows: int
    block_tables: Mapping[Window | None, Sequence[int]]
    rope_stretch: float = 1.0
    adapter: int = 0
    states: tuple[int, int] = (NO_STATE, NO_STATE)


class MediaRows(NamedTuple):
    """Embeddings that take the place of those of the tokens from `first` on."""

    first: int
    embeddings: Tensor  # [rows, width x parts]: the parts after the first are for `Program.add_media`
    bidirectional: bool = False  # these rows end a span whose tokens see each other


@dataclass(frozen=True)
class Step:
    """Its tensors are int32, but for the last two fields. The next step overwrites them."""

    tokens: Tensor  # [rows]; on the device if the step before is still picking them
    positions: Tensor  # [rows, 3]: time, row and column, which are equal for text
    query_starts: Tensor  # [sequences + 1]: the row at which each begins
    lengths: Tensor  # [sequences]: its tokens, those of this step included
    block_tables: Mapping[Window | None, Tensor]  # [sequences, blocks] for each group of layers
    slots: Mapping[Window | None, Tensor]  # [rows]: where in the group's cache each row is written
    logit_rows: Tensor  # the rows that need logits, in the order in which they are wanted
    adapter_ids: Tensor  # [sequences]: 0 for the base model
    # [sequences, 2]: the recurrent state that each starts from, and another for the one after its last row.
    # Several may read the same one, and none is both read and written, so a step can be run again.
    states: Tensor
    rope_stretch: (
        Tensor | None
    )  # [rows]: Qwen-1's NTK factor, or above 1 for LongRoPE's long factors; None if all are 1
    media: Sequence[MediaRows]

    def extents(self) -> list[tuple[int, int]]:
        """Each sequence's past tokens and rows."""
        rows = self.query_starts.diff().tolist()
        return [(length - count, count) for length, count in zip(self.lengths.tolist(), rows, strict=True)]

    @cached_property
    def row_adapters(self) -> Tensor | None:
        """[rows], or None if all are the base model's."""
        ids = self.adapter_ids.numpy()
        return torch.from_numpy(ids.repeat(np.diff(self.query_starts.numpy()))) if ids.any() else None

    @cached_property
    def rows_seen_ahead(self) -> Tensor | None:
        """[rows]: how many of the rows after it each sees in a bidirectional span. None if there is no such span."""
        ahead = np.zeros(len(self.tokens), np.int32)
        for first, embeddings, bidirectional in self.media:
            if bidirectional:
                ahead[first : first + len(embeddings)] = np.arange(len(embeddings))[::-1]
        return torch.from_numpy(ahead) if ahead.any() else None


class _Buffer:
    def __init__(self, *shape: int) -> None:
        self.array = np.zeros(shape, np.int32)

    def filled(self, values: ArrayLike, count: int) -> Tensor:
        self.array[:count] = values
        return torch.from_numpy(self.array[:count])


class StepBuffers:
    def __init__(self, rows: int, sequences: int, blocks: int, windows: Iterable[Window | None]) -> None:
        self._tokens, self._positions, self._logit_rows = _Buffer(rows), _Buffer(rows, 3), _Buffer(rows)
        self._starts, self._lengths, self._adapters = _Buffer(sequences + 1), _Buffer(sequences), _Buffer(sequences)
        self._states = _Buffer(sequences, 2)
        self._tables = {window: np.zeros((sequences, blocks), np.int32) for window in windows}
        self._slots = {window: _Buffer(rows) for window in self._tables}

    def fill(
        self,
        segments: Sequence[Segment],
        *,
        tokens: ArrayLike = 0,
        positions: ArrayLike | None = None,
        logit_rows: Sequence[int] = (),
        media: Sequence[MediaRows] = (),
    ) -> Step:
        """By default a token's position is its index in its sequence."""
        pasts, counts, _, stretches, adapters, states = zip(*segments, strict=True)
        starts, lengths = [0, *accumulate(counts)], [past + count for past, count in zip(pasts, counts, strict=True)]
        rows, sequences = starts[-1], len(segments)
        if positions is None:
            positions = np.concatenate([*map(np.arange, pasts, lengths)])[:, None]
        slots = {}
        for window, table in self._tables.items():
            places: list[int] = []
            for row, (segment, length) in enumerate(zip(segments, lengths, strict=True)):
                if len(blocks := segment.block_tables[window]) < blocks_for(length):
                    raise ValueError("a block table is too short for its tokens")
                table[row, : len(blocks)] = blocks
                own = range(segment.past, length)
                places += [blocks[index // BLOCK_TOKENS] * BLOCK_TOKENS + index % BLOCK_TOKENS for index in own]
            slots[window] = self._slots[window].filled(places, rows)
        return Step(
            self._tokens.filled(tokens, rows),
            self._positions.filled(positions, rows),
            self._starts.filled(starts, sequences + 1),
            self._lengths.filled(lengths, sequences),
            {window: torch.from_numpy(table[:sequences]) for window, table in self._tables.items()},
            slots,
            self._logit_rows.filled(logit_rows, len(logit_rows)),
            self._adapters.filled(adapters, sequences),
            self._states.filled(states, sequences),
            torch.tensor(stretches).repeat_interleave(torch.tensor(counts)) if set(stretches) != {1} else None,
            media,
        )


def step_of(
    segments: Sequence[Segment],
    *,
    tokens: ArrayLike = 0,
    positions: ArrayLike | None = None,
    logit_rows: Sequence[int] = (),
    media: Sequence[MediaRows] = (),
) -> Step:
    """In buffers of its own."""
    blocks = max((len(table) for segment in segments for table in segment.block_tables.values()), default=0)
    buffers = StepBuffers(sum(segment.rows for segment in segments), len(segments), blocks, segments[0].block_tables)
    return buffers.fill(segments, tokens=tokens, positions=positions, logit_rows=logit_rows, media=media)
