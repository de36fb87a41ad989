"""The native CPU kernels: weight packing, and the checks that make passing raw addresses safe."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.kernels import _native  # type: ignore[attr-defined]
from manymodal.kernels.interface import (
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
    Segment,
)
from manymodal.kernels.memory import WeightArena, untouched

DTYPES = (torch.float32, torch.bfloat16)

# csrc/ops.h describes the layout.
_SIDE = 16
_PANEL = 2 * _SIDE


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return _native.instruction_sets()


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def _pad(x: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -x.shape[dim] % multiple
    return F.pad(x, [0, 0] * (x.ndim - 1 - dim) + [0, missing]) if missing else x


def _into_panels(rows: Tensor, gated: bool) -> Tensor:
    """[outputs, ...] as [panel, half, 16, ...]."""
    if gated:
        return _pad(rows.unflatten(0, (2, -1)), 1, _SIDE).unflatten(1, (-1, _SIDE)).transpose(0, 1)
    return _pad(rows, 0, _PANEL).unflatten(0, (-1, 2, _SIDE))


def _cache_shape(heads: Heads, blocks: int) -> tuple[int, ...]:
    return (heads.kv, blocks, _round_up(heads.size, _SIDE) * _SIDE)


class PackedMatrix(Matrix):
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation, arena: WeightArena) -> None:
        gated = activation == "swiglu"
        self.activation = activation
        self.dtype = weight.dtype
        self.inputs = weight.shape[1]
        self.outputs = weight.shape[0] // 2 if gated else weight.shape[0]
        # Moving 32-bit words keeps each pair of bfloat16 steps together.
        words = _pad(weight, 1, _SIDE).contiguous().view(torch.int32)
        squares = _into_panels(words, gated).unflatten(3, (-1, _SIDE * weight.itemsize // 4)).permute(0, 3, 1, 4, 2)
        self.words = arena.take(squares.shape, torch.int32).copy_(squares)  # [panel, chunk, half, word, column]
        self.bias = None if bias is None else _into_panels(bias.float(), gated).contiguous()

    def lookup(self, ids: Tensor) -> Tensor:
        words = self.words[ids // _PANEL, :, ids // _SIDE % 2, :, ids % _SIDE]
        return words.contiguous().view(self.dtype).flatten(1)[:, : self.inputs].float()


class NativeProgram(Program):
    def __init__(self, kernels: "NativeKernels", max_rows: int) -> None:
        self._kernels = kernels
        self._max_rows = max_rows
        self._program = _native.Program(kernels.instruction_set, kernels.dtype == torch.bfloat16)
        self._buffers: dict[str, Tensor] = {}
        self._in_use: list[Tensor] = []
        self._result = ""

    def _address(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        self._in_use.append(tensor)
        return tensor.data_ptr()

    def _buffer(self, name: str, width: int) -> tuple[int, int]:
        if name not in self._buffers:
            # An odd number of cache lines a row spreads a column over all the cache's sets.
            stride = _round_up(width, _PANEL) + _SIDE
            self._buffers[name] = untouched((self._max_rows, stride), torch.float32)[:, :width]
        buffer = self._buffers[name]
        if buffer.shape[1] != width:
            raise ValueError(f"buffer {name!r} is {buffer.shape[1]} wide, not {width}")
        return buffer.data_ptr(), buffer.stride(0)

    def _norm(self, norm: Norm | None, width: int) -> tuple[int, int, float]:
        if norm is None:
            return 0, 0, 0.0
        vectors = [x if x is None else _pad(x.float().view(width), 0, _SIDE) for x in (norm.weight, norm.bias)]
        return self._address(vectors[0]), self._address(vectors[1]), norm.eps

    def linear(
        self, source: str, target: str, matrix: Matrix, *, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        assert isinstance(matrix, PackedMatrix) and matrix.dtype == self._kernels.dtype
        self._program.add_linear(
            self._buffer(source, matrix.inputs),
            self._buffer(target, matrix.outputs),
            self._address(matrix.words),
            self._address(matrix.bias),
            matrix.inputs,
            len(matrix.words),
            self._norm(norm, matrix.inputs),
            _native.Activation[matrix.activation],
            accumulate,
        )
        self._result = target

    def attention(self, source: str, target: str, spec: Attention, cache: KVCache) -> None:
        heads, blocks = spec.heads, cache.keys.shape[1]
        assert cache.keys.shape == _cache_shape(heads, blocks) and cache.keys.dtype == self._kernels.dtype
        assert heads.query % heads.kv == 0
        self._program.add_attention(
            self._buffer(source, heads.qkv_width),
            self._buffer(target, heads.query * heads.size),
            self._address(cache.keys),
            self._address(cache.values),
            blocks,
            heads.query,
            heads.kv,
            heads.size,
            spec.scale,
            spec.causal,
            self._norm(spec.query_norm, heads.size),
            self._norm(spec.key_norm, heads.size),
        )
        self._result = target

    def run(
        self, inputs: Mapping[str, Tensor], segments: Sequence[Segment] = (), rotation: Rotation | None = None
    ) -> Tensor:
        (rows,) = {len(x) for x in inputs.values()}
        if rows > self._max_rows:
            raise ValueError(f"{rows} rows given to a program built for {self._max_rows}")
        for name, x in inputs.items():
            self._buffers[name][:rows] = x
        angles = (0, 0, 0)
        if rotation is not None:
            cos, sin = (x.float().contiguous() for x in rotation)
            assert cos.shape == sin.shape and len(cos) == rows
            angles = (cos.data_ptr(), sin.data_ptr(), cos.shape[1])
        self._program.run(rows, segments, *angles, self._kernels.threads)
        return self._buffers[self._result][:rows]


class NativeKernels(Kernels):
    def __init__(self, instruction_set: str, dtype: torch.dtype) -> None:
        assert dtype in DTYPES
        self.instruction_set = instruction_set
        self.name = f"native {instruction_set}"
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.threads = torch.get_num_threads()
        self._arena = WeightArena()

    def matrix(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Matrix:
        return PackedMatrix(weight.to(self.dtype), bias, activation, self._arena)

    def kv_cache(self, heads: Heads, blocks: int) -> KVCache:
        return KVCache(*(untouched(_cache_shape(heads, blocks), self.dtype) for _ in range(2)))

    def program(self, max_rows: int) -> Program:
        return NativeProgram(self, max_rows)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        assert logits.dtype == torch.float32 and logits.stride(1) == 1 and len(logits) == len(draws)
        rows = (logits.data_ptr(), logits.stride(0))
        return _native.sample(self.instruction_set, rows, logits.shape[1], draws, self.threads)
