"""The native CPU kernels: the checks that make passing raw addresses safe."""

import copy
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from manymodal.backends.cpu import _native  # type: ignore[attr-defined]
from manymodal.backends.cpu.memory import WeightArena, untouched
from manymodal.backends.cpu.packing import PANEL, SIDE, Format, PackedWeights, pack, pad, round_up
from manymodal.backends.ops import (
    Activation,
    Attention,
    Draw,
    Heads,
    Kernels,
    KVCache,
    Matrix,
    Norm,
    Program,
    Rotation,
    Routing,
    Segment,
)

DTYPES = (torch.float32, torch.bfloat16)


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return _native.instruction_sets()


def _cache_shape(heads: Heads, blocks: int) -> tuple[int, ...]:
    return (heads.kv, blocks, round_up(heads.size, SIDE) * SIDE)


class PackedMatrix(Matrix):
    def __init__(self, kernels: "NativeKernels", weights: PackedWeights) -> None:
        self.instruction_set, self.dtype, self.weights = kernels.instruction_set, kernels.dtype, weights
        self.inputs, self.outputs, self.groups = weights.inputs, weights.outputs, weights.groups
        addresses = weights.memory.data_ptr(), 0 if weights.bias is None else weights.bias.data_ptr()
        shape = (self.inputs, self.outputs, weights.panels, self.groups, len(weights.memory) // self.groups)
        self.spec = (*addresses, *shape, _native.Format[weights.format], _native.Activation[weights.activation])

    def lookup(self, ids: Tensor) -> Tensor:
        assert self.groups == 1 and self.weights.activation == "none"
        rows = torch.empty(len(ids), self.inputs, dtype=torch.float32)
        target = rows.data_ptr(), self.inputs
        _native.look_up(self.instruction_set, self.dtype == torch.bfloat16, self.spec, ids.tolist(), target)
        return rows


class NativeProgram(Program):
    def __init__(self, kernels: "NativeKernels", max_rows: int) -> None:
        self._kernels = kernels
        self._max_rows = max_rows
        self._program = _native.Program(kernels.instruction_set, kernels.dtype == torch.bfloat16)
        self._buffers: dict[str, Tensor] = {}
        self._in_use: list[Tensor | Matrix] = []
        self._result = ""

    def _address(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        self._in_use.append(tensor)
        return tensor.data_ptr()

    def _buffer(self, name: str, width: int) -> tuple[int, int]:
        if name not in self._buffers:
            # An odd number of cache lines a row spreads a column over all the cache's sets.
            stride = round_up(width, PANEL) + SIDE
            self._buffers[name] = untouched((self._max_rows, stride), torch.float32)[:, :width]
        buffer = self._buffers[name]
        if buffer.shape[1] != width:
            raise ValueError(f"buffer {name!r} is {buffer.shape[1]} wide, not {width}")
        return buffer.data_ptr(), buffer.stride(0)

    def _norm(self, norm: Norm | None, width: int) -> tuple[int, int, float]:
        if norm is None:
            return 0, 0, 0.0
        return self._vector(norm.weight, width), self._vector(norm.bias, width), norm.eps

    def _vector(self, values: Tensor | None, width: int) -> int:
        return self._address(None if values is None else pad(values.float().view(width), 0, SIDE))

    def _matrix(self, matrix: Matrix) -> tuple[object, ...]:
        assert isinstance(matrix, PackedMatrix) and matrix.dtype == self._kernels.dtype
        self._in_use.append(matrix)
        return matrix.spec

    def linear(
        self, source: str, target: str, matrix: Matrix, *, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        assert isinstance(matrix, PackedMatrix) and (norm is None or matrix.groups == 1)
        self._program.add_linear(
            self._buffer(source, matrix.groups * matrix.inputs),
            self._buffer(target, matrix.groups * matrix.outputs),
            self._matrix(matrix),
            self._norm(norm, matrix.inputs),
            accumulate,
        )
        self._result = target

    def add_normed(self, source: str, target: str, norm: Norm) -> None:
        width = len(norm.weight)
        self._program.add_normed(
            self._buffer(source, width), self._buffer(target, width), width, self._norm(norm, width)
        )
        self._result = target

    def attention(self, source: str, target: str, spec: Attention, cache: KVCache, *, keys: str | None = None) -> None:
        heads, blocks = spec.heads, cache.keys.shape[1]
        assert cache.keys.shape == _cache_shape(heads, blocks) and cache.keys.dtype == self._kernels.dtype
        width, normed = heads.query * heads.size, len(spec.key_norm.weight) if spec.key_norm else heads.size
        assert heads.query % heads.kv == 0 and normed <= heads.size
        address, stride = self._buffer(source, width if keys else heads.qkv_width)
        self._program.add_attention(
            (address, stride),
            self._buffer(keys, heads.cached_width) if keys else (address + width * torch.float32.itemsize, stride),
            self._buffer(target, width),
            self._address(cache.keys),
            self._address(None if heads.latent else cache.values),
            blocks,
            heads.query,
            heads.kv,
            heads.size,
            spec.scale,
            spec.causal,
            self._norm(spec.query_norm, heads.size),
            self._norm(spec.key_norm, normed),
            heads.size - normed,
        )
        self._result = target

    def experts(
        self, hidden: str, logits: str, routing: Routing, up: Sequence[Matrix], down: Sequence[Matrix], norm: Norm
    ) -> None:
        ups, downs = cast(Sequence[PackedMatrix], up), cast(Sequence[PackedMatrix], down)
        ((width, inner),) = {(m.inputs, m.outputs) for m in ups} | {(m.outputs, m.inputs) for m in downs}
        assert len(up) == len(down) == routing.experts + routing.shared and inner > 0
        assert routing.chosen <= routing.experts and routing.experts % routing.groups == 0
        assert all(matrix.weights.bias is None for matrix in (*ups, *downs))
        counts = (routing.experts, routing.chosen, routing.shared, routing.groups, routing.chosen_groups)
        rules = (routing.sigmoid, routing.normalise, routing.gated_shared, routing.scale)
        self._program.add_experts(
            self._buffer(hidden, width),
            self._buffer(logits, routing.experts + routing.gated_shared),
            self._buffer(hidden, width),
            [self._matrix(matrix) for matrix in up],
            [self._matrix(matrix) for matrix in down],
            self._norm(norm, width),
            (*counts, *rules, self._vector(routing.bias, routing.experts)),
        )
        self._result = hidden

    def run(
        self, inputs: Mapping[str, Tensor], segments: Sequence[Segment] = (), rotation: Rotation | None = None
    ) -> Tensor:
        (rows,) = {len(x) for x in inputs.values()}
        if rows > self._max_rows:
            raise ValueError(f"{rows} rows given to a program built for {self._max_rows}")
        for name, x in inputs.items():
            self._buffers[name][:rows] = x
        angles = (0, 0, 0, 0)
        if rotation is not None:
            cos, sin, scale = rotation
            assert all(
                x is None or (x.dtype == torch.float32 and x.is_contiguous() and len(x) == rows) for x in rotation
            )
            assert cos.shape == sin.shape
            angles = (cos.data_ptr(), sin.data_ptr(), cos.shape[1], 0 if scale is None else scale.data_ptr())
        self._program.run(rows, segments, *angles, self._kernels.threads)
        return self._buffers[self._result][:rows]


class NativeKernels(Kernels):
    def __init__(self, instruction_set: str, dtype: torch.dtype, *, int8: bool = False) -> None:
        assert dtype in DTYPES
        self.instruction_set = instruction_set
        self.name = f"native {instruction_set}{' with int8' if int8 else ''}"
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.threads = torch.get_num_threads()
        self.cheap_rows = _native.tile_rows(instruction_set)
        self._arena = WeightArena()
        self._format: Format = "floats"
        if dtype == torch.bfloat16 and _native.prefers_int16(instruction_set):
            self._format = "int16"
        self._decoder_format: Format = "int8" if int8 else self._format

    def _with_format(self, format: Format) -> Kernels:
        kernels = copy.copy(self)
        kernels._format = format
        return kernels

    def for_layer(self, index: int) -> Kernels:
        return self._with_format(self._decoder_format)

    def for_head(self) -> Kernels:
        return self._with_format(self._decoder_format)

    def unquantized(self) -> Kernels:
        return self._with_format("floats")

    def matrix(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Matrix:
        weight, format = weight.to(self.dtype), self._format if weight.ndim == 2 else "floats"
        matrix = PackedMatrix(self, pack(weight, bias, activation, format, self._arena.take))
        if format == "int16":
            weight, room = weight.contiguous(), matrix.weights.memory
            if not _native.convert_to_int16(self.instruction_set, weight.data_ptr(), matrix.spec, self.threads):
                return PackedMatrix(self, pack(weight, bias, activation, "floats", lambda size: room[:size]))
        return matrix

    def kv_cache(self, heads: Heads, blocks: int) -> KVCache:
        keys = untouched(_cache_shape(heads, blocks), self.dtype)
        return KVCache(keys, keys if heads.latent else untouched(keys.shape, self.dtype))

    def program(self, max_rows: int) -> Program:
        return NativeProgram(self, max_rows)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        assert logits.dtype == torch.float32 and logits.stride(1) == 1 and len(logits) == len(draws)
        rows = (logits.data_ptr(), logits.stride(0))
        return _native.sample(self.instruction_set, rows, logits.shape[1], draws, self.threads)
