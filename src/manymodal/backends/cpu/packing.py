"""Lays weights out as the native kernels read them. csrc/ops.h describes the layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.ops import GATED, Activation
from manymodal.weights.weight import Quantized, Values

Format = Literal["floats", "int16", "int8"]
Take = Callable[[int], Tensor]  # gives so many bytes

SIDE = 16
PANEL = 2 * SIDE
_STREAMS = 2
_SCALED_STEPS = 128
_QUANTIZED_AT_ONCE = 1 << 19  # weights, so that their float32 copy stays in the cache

INT8_BYTES_PER_WEIGHT = 1 + torch.float32.itemsize / _SCALED_STEPS


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def pad(x: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -x.shape[dim] % multiple
    return F.pad(x, [0, 0] * (x.ndim - 1 - dim) + [0, missing]) if missing else x


def _into_panels(rows: Tensor, gated: bool) -> Tensor:
    """[outputs, ...] as [panel, half, 16, ...]."""
    if gated:
        return pad(rows.unflatten(0, (2, -1)), 1, SIDE).unflatten(1, (-1, SIDE)).transpose(0, 1)
    return pad(rows, 0, PANEL).unflatten(0, (-1, 2, SIDE))


def is_native_int8(values: Values) -> bool:
    """Whether the kernels can multiply these codes as they are."""
    return isinstance(values, Quantized) and values.format() == (torch.int8, _SCALED_STEPS, True, None)


def quantize(weight: Tensor) -> Quantized:
    rows, inputs = weight.shape
    values = torch.empty(rows, inputs, dtype=torch.int8)
    scales = torch.empty(rows, math.ceil(inputs / _SCALED_STEPS))
    stride = max(1, _QUANTIZED_AT_ONCE // inputs)
    for start in range(0, rows, stride):
        part = slice(start, start + stride)
        runs = pad(weight[part], 1, _SCALED_STEPS).float().unflatten(1, (-1, _SCALED_STEPS))
        scales[part] = (runs.abs().amax(2) / 127).clamp(min=torch.finfo().tiny)
        values[part] = (runs / scales[part, :, None]).round_().flatten(1)[:, :inputs]
    return Quantized(values, scales, _SCALED_STEPS)


@dataclass(frozen=True)
class PackedWeights:
    memory: Tensor  # bytes
    bias: Tensor | None
    inputs: int
    outputs: int
    groups: int
    format: Format
    activation: Activation

    @property
    def panels(self) -> int:
        return _panels(self.outputs, self.activation)


def _panels(outputs: int, activation: Activation) -> int:
    return math.ceil(outputs / (SIDE if activation in GATED else PANEL))


def pack(values: Values, bias: Tensor | None, activation: Activation, format: Format, take: Take) -> PackedWeights:
    """For int16 this only makes room, which the native code fills."""
    gated = activation in GATED
    assert is_native_int8(values) == (format == "int8")
    weight, scales = (values.codes, values.scales.float()) if isinstance(values, Quantized) else (values, None)
    assert weight.ndim == 2 or (bias is None and activation == "none" and format == "floats")
    groups, rows, inputs = weight.shape if weight.ndim == 3 else (1, *weight.shape)
    outputs = rows // 2 if gated else rows
    if format == "int16":
        columns, steps = _panels(outputs, activation) * PANEL, round_up(inputs, _STREAMS * SIDE)
        size = columns * steps * torch.int16.itemsize + (columns + steps) * torch.float32.itemsize
        memory = take(size)
    else:
        weight = pad(weight, 1, PANEL).flatten(0, 1) if weight.ndim == 3 else weight
        memory = _lay_out(weight, torch.empty(len(weight), 0) if scales is None else scales, groups, gated, take)
    bias = None if bias is None else _into_panels(bias.float(), gated).contiguous()
    return PackedWeights(memory, bias, inputs, outputs, groups, format, activation)


def _lay_out(weight: Tensor, scales: Tensor, groups: int, gated: bool, take: Take) -> Tensor:
    # A word is a float32, or a pair of narrower steps that have to stay together.
    words = pad(weight, 1, _STREAMS * SIDE).contiguous().view(torch.int16 if weight.itemsize == 1 else torch.int32)
    chunks = words.unflatten(1, (-1, _STREAMS, SIDE * weight.itemsize // words.itemsize))
    squares = _into_panels(chunks, gated).unflatten(0, (groups, -1)).permute(0, 2, 5, 1, 4, 6, 3)
    scales = _into_panels(scales, gated).permute(0, 3, 1, 2)
    memory = take(squares.nbytes + scales.nbytes)
    # [group, half, stream, panel, chunk in the stream, word, column], then [panel, run, half, column]
    memory[: squares.nbytes].view(words.dtype).view(squares.shape).copy_(squares)
    memory[squares.nbytes :].view(torch.float32).view(scales.shape).copy_(scales)
    return memory
