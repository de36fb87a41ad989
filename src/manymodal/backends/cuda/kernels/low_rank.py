"""Adds every row's own adapter to a product, in two launches: down to the adapters' ranks, and up to the outputs.

A program takes a tile of rows that share an adapter, and finds that adapter's factors by their addresses in a table.
So a graph goes on working while adapters come and go.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from manymodal.backends.cuda.kernels.common import SMALLEST_DOT, blocks_of, dot, load_floats
from manymodal.backends.cuda.row_tables import ADAPTER_TILE_ROWS, AdapterTiles

# The table is int64, [adapters, updates, fields]. An update has its rank, the addresses of its factors, [rank, inputs]
# and [rank, outputs], and its first output and its outputs, both in units of OUTPUT_UNIT. Spare entries are all 0.
UPDATE_FIELDS = 5
OUTPUT_UNIT = 16  # so that the compiler knows the rows to be aligned

_FIELDS, _UNIT = tl.constexpr(UPDATE_FIELDS), tl.constexpr(OUTPUT_UNIT)
_ROWS, _RANKS = tl.constexpr(ADAPTER_TILE_ROWS), tl.constexpr(SMALLEST_DOT)
_MOST_SPLITS = 8
_FEW_ROWS = 512  # too few to fill the chip, so their inputs are split
_DEPTH, _COLUMNS = 128, 256
_SPARE_PROGRAMS = 16  # for tiles that are not full. With more tiles than programs, a program takes several


@triton.jit
def _tile(Tile: tl.tensor, Rows: tl.tensor) -> tl.tuple:
    is_place = tl.arange(0, _ROWS) < tl.load(Tile + 1)
    place = tl.load(Tile) + tl.arange(0, _ROWS)
    return place, is_place, tl.load(Rows + place, is_place, 0).to(tl.int64), tl.load(Tile + 2)


@triton.jit
def _factor(Address: tl.tensor, Like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(Address).to(tl.pointer_type(Like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=["adapters", "updates", "rank_blocks"])
def _project_down(
    X: tl.tensor, x_stride: tl.tensor, inputs: tl.tensor, Low: tl.tensor,
    Rows: tl.tensor, Tiles: tl.tensor, Used: tl.tensor, Table: tl.tensor,
    adapters: tl.tensor, updates: tl.tensor, rank_blocks: tl.tensor, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    block, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_rank, depths = block % rank_blocks * _RANKS, (inputs + DEPTH - 1) // DEPTH
    lane = tl.arange(0, _RANKS)[None, :]
    for tile in range(tl.program_id(0), tl.load(Used), tl.num_programs(0)):
        place, is_place, row, adapter = _tile(Tiles + tile * 3, Rows)
        Update = Table + (adapter * updates + block // rank_blocks) * _FIELDS
        rank = tl.load(Update, adapter < adapters, 0).to(tl.int32)
        if first_rank < rank:
            Down = _factor(Update + 1, X) + (first_rank + lane) * inputs
            low = tl.zeros([_ROWS, _RANKS], tl.float32)
            for depth in range(split * depths // splits, (split + 1) * depths // splits):
                channel = depth * DEPTH + tl.arange(0, DEPTH)
                is_input = channel < inputs
                x = tl.load(X + row[:, None] * x_stride + channel[None, :], is_place[:, None] & is_input[None, :], 0.0)
                low = dot(x, tl.load(Down + channel[:, None], is_input[:, None] & (first_rank + lane < rank), 0.0), low)
            at = ((place.to(tl.int64) * tl.num_programs(1) + block) * splits + split) * _RANKS
            tl.store(Low + at[:, None] + lane, low, is_place[:, None])


@triton.jit(do_not_specialize=["splits", "adapters", "updates", "rank_blocks"])
def _project_up(
    X: tl.tensor, Y: tl.tensor, y_stride: tl.tensor, outputs: tl.tensor, Low: tl.tensor, splits: tl.tensor,
    Rows: tl.tensor, Tiles: tl.tensor, Used: tl.tensor, Table: tl.tensor,
    adapters: tl.tensor, updates: tl.tensor, rank_blocks: tl.tensor, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`X` only gives the factors' type."""
    first_column = tl.program_id(1) * COLUMNS
    column, lane = (first_column + tl.arange(0, COLUMNS))[None, :], tl.arange(0, _RANKS)
    split = tl.arange(0, SPLITS)[None, :, None]
    for tile in range(tl.program_id(0), tl.load(Used), tl.num_programs(0)):
        place, is_place, row, adapter = _tile(Tiles + tile * 3, Rows)
        y = tl.zeros([_ROWS, COLUMNS], tl.float32)
        for update in range(tl.where(adapter < adapters, updates, 0)):
            Update = Table + (adapter * updates + update) * _FIELDS
            first, width = tl.load(Update + 3).to(tl.int32) * _UNIT, tl.load(Update + 4).to(tl.int32) * _UNIT
            is_near = (first < first_column + COLUMNS) & (first_column < first + width)
            rank = tl.where(is_near, tl.load(Update).to(tl.int32), 0)
            Up, is_changed = _factor(Update + 2, X), (column >= first) & (column < first + width)
            for block in range((rank + _RANKS - 1) // _RANKS):
                at = ((place.to(tl.int64) * updates + update) * rank_blocks + block)[:, None, None] * splits + split
                low = tl.load(Low + at * _RANKS + lane[None, None, :], is_place[:, None, None] & (split < splits), 0.0)
                each = (lane + block * _RANKS)[:, None]
                up = tl.load(Up + each * width + (column - first), (each < rank) & is_changed, 0.0)
                y = dot(tl.sum(low, 1).to(up.dtype), up, y)
        Out, inside = Y + row[:, None] * y_stride + column, is_place[:, None] & (column < outputs)
        tl.store(Out, load_floats(Out, inside) + y, inside)


def add_low_rank(x: Tensor, y: Tensor, tiles: AdapterTiles, table: Tensor, most_rank: int) -> None:
    """Changes `y`, [rows, outputs], in place. The factors have the dtype of `x`."""
    (adapters, updates, _), inputs, outputs, places = table.shape, x.shape[1], y.shape[1], len(tiles.rows)
    programs = min(len(tiles.tiles), places // ADAPTER_TILE_ROWS + _SPARE_PROGRAMS)
    if not programs:
        return
    rank_blocks = blocks_of(most_rank, SMALLEST_DOT)
    splits = min(blocks_of(inputs, 2 * _DEPTH), _MOST_SPLITS) if places <= _FEW_ROWS else 1
    low = x.new_empty(places, updates * rank_blocks, splits, SMALLEST_DOT, dtype=torch.float32)
    where = (*tiles, table, adapters, updates, rank_blocks)
    _project_down[programs, updates * rank_blocks, splits](x, x.stride(0), inputs, low, *where, DEPTH=_DEPTH)
    _project_up[programs, blocks_of(outputs, _COLUMNS)](
        x, y, y.stride(0), outputs, low, splits, *where, SPLITS=_MOST_SPLITS, COLUMNS=_COLUMNS,
        num_stages=1, maxnreg=255,
    )  # fmt: skip
