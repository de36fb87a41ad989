"""Paged attention with an online softmax, reading the cache in place.

In prefill a program takes a tile of one head's queries. In decode it takes one row's heads that share a key head, and a
split of the keys, so that one long sequence still fills the chip. A second kernel merges the splits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from manymodal.backends.cache import BLOCK_TOKENS
from manymodal.backends.cuda.kernels.cache_write import scales_by_side
from manymodal.backends.cuda.kernels.common import SMALLEST_DOT, blocks_of, converted, dot, load_floats, power_of_two
from manymodal.backends.cuda.runtime import Chip, chip_of
from manymodal.backends.cuda.step import TILE_FIELDS, TILE_ROWS
from manymodal.backends.ops import Attention

MOST_SPLITS = 64
_FEWEST_SPLITS = 8  # so that one long sequence does not hold up a large batch
_LOG2_E = tl.constexpr(1.4426950408889634)
_LIFT = tl.constexpr(64.0)  # for softmax weights that take on an int8 value's scale, and would underflow in float16
_PAGE = tl.constexpr(BLOCK_TOKENS)
_FIELDS = tl.constexpr(TILE_FIELDS)
_TILE_ROWS = tl.constexpr(TILE_ROWS)


class Operands(NamedTuple):
    """Each is [rows or slots, heads, channels]."""

    queries: Tensor
    keys: Tensor
    values: Tensor | None  # None if they are the keys
    rope_queries: Tensor | None = None  # MLA's further channels, whose keys all the heads share
    rope_keys: Tensor | None = None
    scales: Tensor | None = None  # if the keys and values are int8, as `KVCache` has them


class Pages(NamedTuple):
    tiles: Tensor
    table: Tensor | None  # None if the keys lie in the table's order, from its entry `first` on
    first: int = 0
    ahead: Tensor | None = None  # as `Step.rows_seen_ahead`, for prefill


class Splits(NamedTuple):
    mixed: Tensor  # [rows, heads, splits, size]: each split's own weighted mean of the values
    log_totals: Tensor  # [rows, heads, splits], to base 2. Where it is minus infinity, the mean was not written


@triton.jit
def _load_heads(Head: tl.tensor, is_head: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, BLOCK)[None, :]
    return tl.load(Head[:, None] + channel, is_head[:, None] & (channel < SIZE), 0.0)


@triton.jit
def _first_visible(position: tl.tensor, window: tl.tensor, CHUNKED: tl.constexpr) -> tl.tensor:
    return position - position % window if CHUNKED else tl.maximum(position - window + 1, 0)


@triton.jit
def _last_visible(
    position: tl.tensor, ahead: tl.tensor, window: tl.tensor, CAUSAL: tl.constexpr, CHUNKED: tl.constexpr
) -> tl.tensor:
    """For attention that is causal or has a window. It may lie past the sequence's end."""
    last = position + (ahead if CAUSAL else window - 1)
    return tl.minimum(last, position - position % window + window - 1) if CHUNKED else last


@triton.jit(
    do_not_specialize=[
        "Tiles",
        "Table",
        "table_stride",
        "first_page",
        "group",
        "kv_heads",
        "window",
        "least_keys",
        "Sinks",
        "sinks",
    ]
)
def _attend(
    Q: tl.tensor, q_row: tl.tensor, q_head: tl.tensor, K: tl.tensor, k_slot: tl.tensor, k_head: tl.tensor,
    V: tl.tensor, v_slot: tl.tensor, v_head: tl.tensor,
    RopeQ: tl.tensor, rope_q_row: tl.tensor, rope_q_head: tl.tensor, RopeK: tl.tensor, rope_k_slot: tl.tensor,
    KeyScales: tl.tensor, ValueScales: tl.tensor, kv_heads: tl.tensor,
    Out: tl.tensor, out_row: tl.tensor, out_head: tl.tensor, LogTotals: tl.tensor,
    Tiles: tl.tensor, Table: tl.tensor, table_stride: tl.tensor, first_page: tl.tensor, Ahead: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor, soft_cap: tl.tensor, window: tl.tensor, least_keys: tl.tensor, Sinks: tl.tensor, sinks: tl.tensor,
    CAUSAL: tl.constexpr, WINDOWED: tl.constexpr, CHUNKED: tl.constexpr, CAPPED: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, ROPE_SIZE: tl.constexpr, ROPE_BLOCK: tl.constexpr,
    V_SIZE: tl.constexpr, V_BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    lane, split = tl.arange(0, QUERIES), tl.program_id(2)
    if LogTotals is not None:
        Tile, skipped = Tiles + tl.program_id(0) * _FIELDS, 0
        parts = (group + QUERIES - 1) // QUERIES
        kv_head, member = tl.program_id(1) // parts, tl.program_id(1) % parts * QUERIES + lane
        head, token, last_token, is_query = kv_head * group + member, lane * 0, 0, member < group
        row = tl.program_id(0).to(tl.int64) + token
    else:
        part = tl.num_programs(0) - 1 - tl.program_id(0)  # the last queries see the most keys, so they start first
        Tile, skipped = Tiles + part // (_TILE_ROWS // QUERIES) * _FIELDS, part % (_TILE_ROWS // QUERIES) * QUERIES
        rows = tl.load(Tile + 1)
        if skipped >= rows:
            return
        kv_head, head, token = tl.program_id(1) // group, tl.program_id(1) + lane * 0, skipped + lane
        last_token, is_query = tl.minimum(skipped + QUERIES, rows) - 1, token < rows
        row = tl.load(Tile).to(tl.int64) + token
    past, length, first_entry = tl.load(Tile + 2), tl.load(Tile + 3), tl.load(Tile + 4)
    start = _first_visible(past + skipped, window, CHUNKED) if WINDOWED else 0
    end = length
    if CAUSAL or WINDOWED:  # no row sees further than the last one
        ahead = 0 if Ahead is None else tl.load(Ahead + tl.load(Tile) + last_token)
        end = tl.minimum(_last_visible(past + last_token, ahead, window, CAUSAL, CHUNKED) + 1, length)
    if LogTotals is not None:
        splits = tl.num_programs(2)
        share = (tl.maximum((end - start + splits - 1) // splits, least_keys) + KEYS - 1) // KEYS * KEYS
        start += split * share
        end = tl.minimum(end, start + share)
        LogTotals += (row * (tl.num_programs(1) // parts * group) + head) * splits + split
        if start >= end:
            tl.store(LogTotals, float("-inf"), is_query)
            return

    q = _load_heads(Q + row * q_row + head * q_head, is_query, SIZE, BLOCK)
    if RopeQ is not None:
        rope_q = _load_heads(RopeQ + row * rope_q_row + head * rope_q_head, is_query, ROPE_SIZE, ROPE_BLOCK)
    # The first peak is finite, since a window can hide a whole block of keys from a query.
    has_sink = is_query & (sinks != 0) & (split == 0)
    peak = tl.where(has_sink, load_floats(Sinks + head, has_sink) * _LOG2_E, -1e30)
    total, mixed = has_sink.to(tl.float32), tl.zeros([QUERIES, V_BLOCK], tl.float32)
    position = (past + token)[:, None]
    if CAUSAL or WINDOWED:
        aheads = 0 if Ahead is None else tl.load(Ahead + row, is_query, 0)[:, None]
        last_seen = tl.minimum(_last_visible(position, aheads, window, CAUSAL, CHUNKED), end - 1)
    for first_key in range(start, end, KEYS):
        key = first_key + tl.arange(0, KEYS)
        is_key = key < end
        if Table is None:
            slot = ((first_entry - first_page) * _PAGE + key).to(tl.int64)
        else:
            page = tl.load(Table + (first_entry + key // _PAGE) * table_stride, is_key, 0)
            slot = page.to(tl.int64) * _PAGE + key % _PAGE
        k = converted(_load_heads(K + slot * k_slot + kv_head * k_head, is_key, SIZE, BLOCK), q.dtype)
        scores = dot(q, tl.trans(k), tl.zeros([QUERIES, KEYS], tl.float32))
        if RopeQ is not None:
            rope_k = converted(_load_heads(RopeK + slot * rope_k_slot, is_key, ROPE_SIZE, ROPE_BLOCK), q.dtype)
            scores = dot(rope_q, tl.trans(rope_k), scores)
        if KeyScales is not None:
            scores *= tl.load(KeyScales + slot * kv_heads + kv_head, is_key, 0.0)[None, :]
        if CAPPED:
            scores = (2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1) * (soft_cap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        is_seen = key[None, :] <= last_seen if (CAUSAL or WINDOWED) and LogTotals is None else is_key[None, :]
        if WINDOWED and LogTotals is None:
            is_seen &= key[None, :] >= _first_visible(position, window, CHUNKED)
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        v = k if V is None else _load_heads(V + slot * v_slot + kv_head * v_head, is_key, V_SIZE, V_BLOCK)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        if ValueScales is not None:
            weights *= (tl.load(ValueScales + slot * kv_heads + kv_head, is_key, 0.0) * _LIFT)[None, :]
        mixed = dot(weights.to(q.dtype), converted(v, q.dtype), mixed * fade[:, None])

    if ValueScales is not None:
        mixed /= _LIFT
    channel = tl.arange(0, V_BLOCK)[None, :]
    Out += (row * out_row + head * out_head + split * V_SIZE)[:, None] + channel
    tl.store(Out, mixed / total[:, None], is_query[:, None] & (channel < V_SIZE))
    if LogTotals is not None:
        tl.store(LogTotals, peak + tl.log2(total), is_query)


@triton.jit
def split_shares(log_totals: tl.tensor) -> tl.tensor:
    """Each split's part in its row's softmax. They are all 0 for a row that only pads the step."""
    weights = tl.exp2(log_totals - tl.maximum(tl.max(log_totals, 1), -1e30)[:, None])
    total = tl.sum(weights, 1)[:, None]
    return weights / tl.where(total == 0, 1.0, total)


@triton.jit(do_not_specialize=["heads"])
def _merge(
    Mixed: tl.tensor, LogTotals: tl.tensor, Out: tl.tensor, heads: tl.tensor,
    SPLITS: tl.constexpr, SIZE: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0).to(tl.int64) * HEADS + tl.arange(0, HEADS))[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    split = head * SPLITS + tl.arange(0, SPLITS)[None, :]
    log_totals = tl.load(LogTotals + split, head < heads, float("-inf"))
    is_written = (log_totals != float("-inf"))[:, :, None] & (channel < SIZE)[None, None, :]
    mixed = load_floats(Mixed + split[:, :, None] * SIZE + channel[None, None, :], is_written)
    merged = tl.sum(mixed * split_shares(log_totals)[:, :, None], 1)
    tl.store(Out + head * SIZE + channel[None, :], merged, (head < heads) & (channel < SIZE)[None, :])


class _Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def _tiling(key_channels: int, value_channels: int, itemsize: int, chip: Chip, decode: bool, paged: bool) -> _Tiling:
    """The largest whose sums stay in registers, and whose operands fit in shared memory.

    There are no `value_channels` if the keys serve as the values.
    """
    is_narrow = max(key_channels, value_channels) <= 128
    if itemsize == torch.float32.itemsize:  # which is multiplied without tensor cores
        return _Tiling(32 if is_narrow and not decode else SMALLEST_DOT, 32 if is_narrow else SMALLEST_DOT, 8, 1)
    if decode:
        queries, keys, warps = (SMALLEST_DOT, 64, 4) if is_narrow else (SMALLEST_DOT, 32, 8)
    elif (value_channels or key_channels) <= 128:
        queries, keys, warps = TILE_ROWS, 64, 8
    else:
        queries, keys, warps = 64 if key_channels <= 256 else SMALLEST_DOT, 32, 8
    room, per_key = chip.shared_memory // itemsize - queries * (key_channels + keys), key_channels + value_channels
    while keys > SMALLEST_DOT and room < 2 * keys * per_key:
        keys //= 2
    buffers = room // (keys * per_key)
    if paged:  # a page's number takes as many stages to arrive as its keys do
        return _Tiling(queries, keys, warps, 5 if buffers >= 2 else 3)
    return _Tiling(queries, keys, warps, max(min(buffers, 3), 1))


def _with_strides(x: Tensor | None) -> tuple[Tensor | None, int, int]:
    return (None, 0, 0) if x is None else (x, x.stride(0), x.stride(1))


def _launch(operands: Operands, pages: Pages, spec: Attention, out: Tensor, log_totals: Tensor | None) -> None:
    queries, keys, values, rope_queries, rope_keys, scales = operands
    _, heads, size = queries.shape
    group, decode = heads // keys.shape[1], log_totals is not None
    rope_size, value_size = 0 if rope_keys is None else rope_keys.shape[2], out.shape[-1]
    block, rope_block, value_block = (power_of_two(n, SMALLEST_DOT) for n in (size, rope_size, value_size))
    key_channels = block + (rope_block if rope_size else 0)
    value_channels, is_paged = 0 if values is None else value_block, pages.table is not None
    tiling = _tiling(key_channels, value_channels, queries.itemsize, chip_of(keys.device), decode, is_paged)
    if decode:
        grid = len(pages.tiles), keys.shape[1] * blocks_of(group, tiling.queries), out.shape[2]
    else:
        grid = len(pages.tiles) * (TILE_ROWS // tiling.queries), heads, 1
    # Whether there are sinks is no constant, so that the self-check's kernel is the one that serves.
    sinks = pages.tiles.view(torch.float32) if spec.sinks is None else spec.sinks
    _attend[grid](
        *_with_strides(queries), *_with_strides(keys), *_with_strides(values), *_with_strides(rope_queries),
        *_with_strides(rope_keys)[:2], *scales_by_side(scales), keys.shape[1], *_with_strides(out), log_totals,
        pages.tiles, pages.table, 0 if pages.table is None else pages.table.stride(0), pages.first, pages.ahead, group,
        float(spec.scale), float(spec.soft_cap or 0), spec.window.size if spec.window else 0,
        tiling.keys * (1 if grid[2] == MOST_SPLITS else 2), sinks, int(spec.sinks is not None),
        CAUSAL=spec.causal, WINDOWED=bool(spec.window), CHUNKED=bool(spec.window and spec.window.chunked),
        CAPPED=bool(spec.soft_cap), SIZE=size, BLOCK=block, ROPE_SIZE=rope_size, ROPE_BLOCK=rope_block,
        V_SIZE=value_size, V_BLOCK=value_block, QUERIES=tiling.queries, KEYS=tiling.keys,
        num_warps=tiling.warps, num_stages=tiling.stages,
        maxnreg=255 if value_channels > 256 else None,  # left to itself, the assembler spills to save a few
    )  # fmt: skip


def attend_prefill(operands: Operands, pages: Pages, spec: Attention, out: Tensor) -> None:
    """Fills the tiles' rows of `out`, [rows, heads, size]."""
    _launch(operands, pages, spec, out, None)


def attend_decode(operands: Operands, pages: Pages, spec: Attention) -> Splits:
    """The tiles are the step's first rows, one each."""
    queries, keys = operands.queries, operands.keys
    rows, heads, chip = len(pages.tiles), queries.shape[1], chip_of(keys.device)
    programs = rows * keys.shape[1] * blocks_of(heads // keys.shape[1], SMALLEST_DOT)
    splits = _FEWEST_SPLITS if programs * _FEWEST_SPLITS >= 2 * chip.multiprocessors else MOST_SPLITS
    splits = min(splits, power_of_two(2 * chip.multiprocessors))
    mixed = queries.new_empty(rows, heads, splits, (keys if operands.values is None else operands.values).shape[2])
    log_totals = keys.new_empty(rows, heads, splits, dtype=torch.float32)
    _launch(operands, pages, spec, mixed, log_totals)
    return Splits(mixed, log_totals)


def merge_splits(splits: Splits, out: Tensor) -> None:
    """Into the first rows of `out`, which is contiguous."""
    rows, heads, count, size = splits.mixed.shape
    block = min(power_of_two(size), 64)
    tile = 4096 // (count * block)
    _merge[blocks_of(rows * heads, tile), blocks_of(size, block)](
        *splits, out, rows * heads, SPLITS=count, SIZE=size, HEADS=tile, BLOCK=block, num_warps=8
    )
