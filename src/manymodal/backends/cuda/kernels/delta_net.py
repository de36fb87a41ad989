"""The gated delta net: a short convolution, the delta rule, and a gated norm.

A program of the rule keeps some columns of one head's memory in registers, for all of a sequence's rows. Decode takes
them one at a time. Prefill takes them in chunks, which turns the rule into products for the tensor cores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from manymodal.backends.cuda.kernels.common import SMALLEST_DOT, blocks_of, load_floats, power_of_two, rows_in_tile
from manymodal.backends.cuda.kernels.norm import norm_arguments, normed
from manymodal.backends.cuda.row_tables import StateTables
from manymodal.backends.ops import DeltaNet
from manymodal.backends.plain.delta_net import L2_EPS

_L2_EPS = tl.constexpr(L2_EPS)
_WIDEST_TILE = 512
_COLUMNS = 32
_CHUNK = 16  # rows. With 32 the registers spill


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    X: tl.tensor, x_stride: tl.tensor, Filters: tl.tensor, States: tl.tensor, state_size: tl.tensor,
    Rows: tl.tensor, rows: tl.tensor, Out: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    is_row, is_channel = row < rows, channel < WIDTH
    index = tl.load(Rows + row * 3, is_row, -1)
    read = tl.load(Rows + row * 3 + 1, is_row, -1).to(tl.int64)
    written = tl.load(Rows + row * 3 + 2, is_row, -1).to(tl.int64)
    y = tl.zeros([ROWS, BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        is_in_step = index + tap >= TAPS - 1
        x = load_floats(X + (row + tap - (TAPS - 1)) * x_stride + channel, is_in_step & is_channel)
        is_in_state = (index + tap < TAPS - 1) & (read >= 0)
        x += tl.load(States + read * state_size + (index + tap) * WIDTH + channel, is_in_state & is_channel, 0.0)
        y += x * tl.load(Filters + channel * TAPS + tap, is_channel, 0.0)
        if tap > 0:  # what the last row sees is what the next step will need
            tl.store(States + written * state_size + (tap - 1) * WIDTH + channel, x, (written >= 0) & is_channel)
    tl.store(Out + row * WIDTH + channel, y * tl.sigmoid(y), is_row & is_channel)


@triton.jit
def _unit(Head: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = load_floats(Head, inside)
    return x * tl.rsqrt(tl.sum(x * x, 1) + _L2_EPS)[:, None]


@triton.jit
def _after_token(
    memory: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, beta: tl.tensor, log_decay: tl.tensor
) -> tl.tuple:
    memory *= tl.exp(log_decay)[:, None]
    key = tl.trans(k)
    memory += key * ((v - tl.sum(memory * key, 0)[None, :]) * beta[:, None])
    return memory, tl.sum(memory * tl.trans(q), 0)[None, :]


@triton.jit
def _after_chunk(
    memory: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, beta: tl.tensor, log_decay: tl.tensor,
    LEVELS: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each token's delta depends on the earlier ones', so together they solve a triangular system."""
    token = tl.arange(0, 1 << LEVELS)
    later, earlier = token[:, None], token[None, :]
    log_kept = tl.cumsum(log_decay, 0)
    fades = tl.exp(tl.where(later >= earlier, log_kept[:, None] - log_kept[None, :], float("-inf")))
    overlaps = tl.where(later > earlier, tl.dot(k, tl.trans(k), input_precision=PRECISION) * fades * beta[:, None], 0.0)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * fades
    kept = tl.exp(log_kept)[:, None]
    out = kept * tl.dot(q, memory, input_precision=PRECISION)
    surprises = beta[:, None] * (v - kept * tl.dot(k, memory, input_precision=PRECISION))

    # Inverts 1 + overlaps, in blocks that double. A power series would cancel badly where keys repeat.
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -overlaps, 0.0))
    for level in tl.static_range(1, LEVELS):
        across = tl.where((later ^ earlier) >> level == 1, overlaps, 0.0)
        inverse -= tl.dot(tl.dot(inverse, across, input_precision=PRECISION), inverse, input_precision=PRECISION)

    deltas = tl.dot(inverse, surprises, input_precision=PRECISION)
    out = tl.dot(scores, deltas, out, input_precision=PRECISION)
    log_last = tl.sum(tl.where(token == (1 << LEVELS) - 1, log_kept, 0.0), 0)
    deltas *= tl.exp(log_last - log_kept)[:, None]
    return tl.dot(tl.trans(k), deltas, memory * tl.exp(log_last), input_precision=PRECISION), out


@triton.jit
def _delta_rule(
    Mixed: tl.tensor, Gates: tl.tensor, gates_stride: tl.tensor, Rates: tl.tensor, Biases: tl.tensor,
    Memories: tl.tensor, state_size: tl.tensor, Sequences: tl.tensor, Out: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, COLUMNS: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A chunk has 2 ** LEVELS rows."""
    Sequences += tl.program_id(0) * 4
    rows = tl.load(Sequences + 1)
    if rows < 0:
        return
    first_row = tl.load(Sequences).to(tl.int64)
    read, written = tl.load(Sequences + 2).to(tl.int64), tl.load(Sequences + 3).to(tl.int64)
    head, channel = tl.program_id(1), tl.arange(0, KEY_BLOCK)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_channel, is_column = channel < KEY_SIZE, (column < VALUE_SIZE)[None, :]
    cell, is_cell = (head * KEY_SIZE + channel[:, None]) * VALUE_SIZE + column[None, :], is_channel[:, None] & is_column
    memory = tl.load(Memories + read * state_size + cell, is_cell & (read >= 0), 0.0)
    rate, bias = tl.load(Rates + head), tl.load(Biases + head)
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    in_keys = head // (HEADS // KEY_HEADS) * KEY_SIZE + channel[None, :]
    in_values = head * VALUE_SIZE + column[None, :]

    for start in range(0, rows, 1 << LEVELS):
        token = start + tl.arange(0, 1 << LEVELS)
        row, is_row = first_row + token, token < rows
        Row = Mixed + row[:, None] * (2 * KEY_WIDTH + HEADS * VALUE_SIZE)
        q = _unit(Row + in_keys, is_row[:, None] & is_channel[None, :])
        k = _unit(Row + KEY_WIDTH + in_keys, is_row[:, None] & is_channel[None, :])
        v = load_floats(Row + 2 * KEY_WIDTH + in_values, is_row[:, None] & is_column)
        beta = tl.sigmoid(load_floats(Gates + row * gates_stride + head, is_row))
        a = load_floats(Gates + row * gates_stride + HEADS + head, is_row) + bias
        log_decay = tl.where(is_row, -rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))), 0.0)
        if LEVELS == 0:
            memory, out = _after_token(memory, q, k, v, beta, log_decay)
        else:
            memory, out = _after_chunk(memory, q, k, v, beta, log_decay, LEVELS, PRECISION)
        Row = Out + row[:, None] * (HEADS * VALUE_SIZE)
        tl.store(Row + in_values, out * KEY_SIZE**-0.5, is_row[:, None] & is_column)
    tl.store(Memories + written * state_size + cell, memory, is_cell & (written >= 0))


@triton.jit(do_not_specialize=["rows"])
def _norm_and_gate(
    X: tl.tensor, Z: tl.tensor, z_stride: tl.tensor, Rows: tl.tensor, rows: tl.tensor, Out: tl.tensor,
    Weight: tl.tensor, Bias: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ITEMS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    item, channel = (tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS))[:, None], tl.arange(0, BLOCK)[None, :]
    row = item // HEADS
    # The rule wrote nothing for a row that only pads the step.
    inside = (tl.load(Rows + row * 3, row < rows, -1) >= 0) & (channel < SIZE)
    x = load_floats(X + item * SIZE + channel, inside)
    z = load_floats(Z + row * z_stride + item % HEADS * SIZE + channel, inside)
    y = normed(x, channel, x, channel, Weight, Bias, eps, SIZE) * z * tl.sigmoid(z)
    tl.store(Out + item * SIZE + channel, y, (row < rows) & (channel < SIZE))


def delta_net(
    source: Tensor, gates: Tensor, spec: DeltaNet, states: Tensor, tables: StateTables, dtype: torch.dtype
) -> Tensor:
    """As `Program.delta_net`, with a result in `dtype`."""
    shape, rows = spec.shape, len(source)
    mixed = source.new_empty(rows, shape.qkv_width, dtype=torch.float32)
    block = min(power_of_two(shape.qkv_width), _WIDEST_TILE)
    _convolve[blocks_of(rows, rows_in_tile(block)), blocks_of(shape.qkv_width, block)](
        source, source.stride(0), spec.convolution, states, states.stride(0), tables.rows, rows, mixed,
        WIDTH=shape.qkv_width, TAPS=shape.taps, ROWS=rows_in_tile(block), BLOCK=block, num_warps=8,
    )  # fmt: skip

    recalled = source.new_empty(rows, shape.value_width, dtype=torch.float32)
    memories = states[:, (shape.taps - 1) * shape.qkv_width :]
    columns = min(power_of_two(shape.value_size, SMALLEST_DOT), _COLUMNS)
    for sequences, chunk in (tables.short, 1), (tables.long, _CHUNK):
        if len(sequences):
            _delta_rule[len(sequences), shape.value_heads, blocks_of(shape.value_size, columns)](
                mixed, gates, gates.stride(0), spec.decay_rate, spec.decay_bias,
                memories, states.stride(0), sequences, recalled,
                KEY_HEADS=shape.key_heads, HEADS=shape.value_heads, KEY_SIZE=shape.key_size,
                VALUE_SIZE=shape.value_size, KEY_BLOCK=power_of_two(shape.key_size, SMALLEST_DOT), COLUMNS=columns,
                LEVELS=chunk.bit_length() - 1, PRECISION="ieee" if dtype == torch.float32 else "tf32",
                num_stages=1, maxnreg=255,
            )  # fmt: skip

    out, items = source.new_empty(recalled.shape, dtype=dtype), rows_in_tile(shape.value_size)
    _norm_and_gate[(blocks_of(rows * shape.value_heads, items),)](
        recalled, source[:, shape.qkv_width :], source.stride(0), tables.rows, rows, out, *norm_arguments(spec.norm),
        HEADS=shape.value_heads, SIZE=shape.value_size, ITEMS=items, BLOCK=power_of_two(shape.value_size), num_warps=8,
    )  # fmt: skip
    return out
