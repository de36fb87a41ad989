"""Activations, gated or not, and the sums of a product's splits before them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from manymodal.backends.cuda.kernels.common import blocks_of, load_floats, power_of_two, rows_in_tile
from manymodal.backends.ops import GATED, Activation

_WIDEST_TILE = 2048


@triton.jit
def activated(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """For a gated kind, `x` is the gate."""
    if KIND == "swiglu":
        x *= tl.sigmoid(x)
    elif KIND == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif KIND == "gelu" or KIND == "geglu_erf":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND != "none":  # GELU's tanh form, since (1 + tanh(y)) / 2 is sigmoid(2y)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x


@triton.jit
def _own_tile(rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    return row, channel, (row < rows) & (channel < width)


@triton.jit
def _summed(X: tl.tensor, stride: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    x = load_floats(X, inside)
    for part in tl.static_range(1, PARTS):
        x += load_floats(X + part * stride, inside)
    return x


@triton.jit(do_not_specialize=["rows"])
def _activate(
    X: tl.tensor, Out: tl.tensor, rows: tl.tensor, width: tl.tensor,
    PARTS: tl.constexpr, KIND: tl.constexpr, IS_GATED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, inside = _own_tile(rows, width, ROWS, BLOCK)
    stride = width * (1 + IS_GATED)
    X += row * PARTS * stride + channel
    y = activated(_summed(X, stride, inside, PARTS), KIND)
    if IS_GATED:
        y *= _summed(X + width, stride, inside, PARTS)
    tl.store(Out + row * width + channel, y, inside)


@triton.jit(do_not_specialize=["rows"])
def _gate(
    X: tl.tensor, x_stride: tl.tensor, Gate: tl.tensor, gate_stride: tl.tensor, Out: tl.tensor,
    rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, inside = _own_tile(rows, width, ROWS, BLOCK)
    gate = tl.sigmoid(load_floats(Gate + row * gate_stride + channel, inside))
    tl.store(Out + row * width + channel, load_floats(X + row * x_stride + channel, inside) * gate, inside)


def _tiling(rows: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """A grid, and its launch's constants."""
    block = min(power_of_two(width), _WIDEST_TILE)
    tile = rows_in_tile(block)
    return (blocks_of(rows, tile), blocks_of(width, block)), {"ROWS": tile, "BLOCK": block, "num_warps": 8}


def sigmoid_gated(x: Tensor, gate: Tensor, dtype: torch.dtype) -> Tensor:
    out, (grid, tiling) = x.new_empty(x.shape, dtype=dtype), _tiling(*x.shape)
    _gate[grid](x, x.stride(0), gate, gate.stride(0), out, *x.shape, **tiling)
    return out


def activate(parts: Tensor, kind: Activation, dtype: torch.dtype) -> Tensor:
    """Adds up [rows, parts, outputs], which is contiguous and may be overwritten, and activates that."""
    rows, count, outputs = parts.shape
    is_in_place = count == 1 and parts.dtype == dtype and kind not in GATED
    if is_in_place and kind == "none":
        return parts[:, 0]
    width = outputs // (1 + (kind in GATED))
    out = parts[:, 0] if is_in_place else parts.new_empty(rows, width, dtype=dtype)
    grid, tiling = _tiling(rows, width)
    _activate[grid](parts, out, rows, width, PARTS=count, KIND=kind, IS_GATED=int(kind in GATED), **tiling)
    return out
