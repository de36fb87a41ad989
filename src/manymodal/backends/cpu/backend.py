"""The backend of native CPU kernels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from manymodal.backends.absorbed import AbsorbedAttention
from manymodal.backends.cache import CacheSpec, KVCache
from manymodal.backends.cpu.kernels import Kernels, address_of, cache_shape, native, rows_of
from manymodal.backends.cpu.matrices import MixedMatrix, PackedMatrix, PackedStack
from manymodal.backends.cpu.memory import WeightArena, untouched
from manymodal.backends.cpu.packing import SIDE, Format, format_of_codes, pack
from manymodal.backends.cpu.program import CpuProgram
from manymodal.backends.ops import (
    GATED,
    Activation,
    Attention,
    Backend,
    Draw,
    LatentAttention,
    LoweredLatentAttention,
    MatrixStack,
    Norm,
    Program,
)
from manymodal.backends.plain.norms import apply_norm
from manymodal.backends.step import Step
from manymodal.weights.quantized import Quantized
from manymodal.weights.quantizer import IntegerQuantization, Quantizer
from manymodal.weights.roles import Role, role_of
from manymodal.weights.weight import Values, Weight, dequantized

DTYPES = (torch.float32, torch.bfloat16)
# PyTorch's own operations get one thread beside a standing team, which is all that so few rows need.
_FEW_ROWS = 32


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return native.instruction_sets()


class CpuBackend(Backend):
    def __init__(
        self, instruction_set: str, dtype: torch.dtype, quantization: IntegerQuantization | None = None
    ) -> None:
        assert dtype in DTYPES
        self.name = f"native {instruction_set}{f' with {quantization}' if quantization else ''}"
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.cheap_rows = native.tile_rows(instruction_set)
        self.kernels = Kernels(instruction_set, dtype)
        self._arena, self._quantizer = WeightArena(), quantization and Quantizer(quantization, self.device)
        self._prefers_int16 = dtype == torch.bfloat16 and native.prefers_int16(instruction_set)
        self._has_vnni = native.has_vnni(instruction_set)

    def matrix(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none", *, role: Role | None = None
    ) -> PackedMatrix | MixedMatrix:
        stored = self._quantized(weight, role := role or role_of(weight.source))
        runs = [stored.read()] if activation in GATED else stored.read_by_format()
        biases = [None] * len(runs) if bias is None else bias.split([run.shape[0] for run in runs])
        parts = [self._of_one_format(*run, activation, role) for run in zip(runs, biases, strict=True)]
        matrix = MixedMatrix(parts) if parts[1:] else parts[0]
        if self.on_matrix:
            self.on_matrix(weight, matrix)
        return matrix

    def _quantized(self, weight: Weight, role: Role) -> Weight:
        return self._quantizer.quantized(weight, role) if self._quantizer else weight

    def _of_one_format(self, values: Values, bias: Tensor | None, activation: Activation, role: Role) -> PackedMatrix:
        if isinstance(values, Quantized) and (
            kept := format_of_codes(values.coding, values.shape[1], has_vnni=self._has_vnni)
        ):
            return self._packed(values, bias, activation, kept)
        dense, kernels = dequantized(values).to(self.dtype), self.kernels
        if role in ("table", "exact") or not self._prefers_int16:
            return self._packed(dense, bias, activation)
        matrix, dense = self._packed(dense, bias, activation, "int16"), dense.contiguous()
        if native.convert_to_int16(kernels.instruction_set, dense.data_ptr(), matrix.spec, kernels.threads):
            return matrix
        room = matrix.weights.memory
        return PackedMatrix(kernels, pack(dense, bias, activation, "floats", lambda size: room[:size]))

    def _packed(
        self, values: Values, bias: Tensor | None = None, activation: Activation = "none", format: Format = "floats"
    ) -> PackedMatrix:
        return PackedMatrix(self.kernels, pack(values, bias, activation, format, self._arena.take))

    def stack(self, experts: Sequence[Weight], activation: Activation = "none") -> MatrixStack:
        roles = [role_of(expert.source) for expert in experts]
        stored = ((self._quantized(expert, role).read(), role) for expert, role in zip(experts, roles, strict=True))
        return PackedStack([self._of_one_format(values, None, activation, role) for values, role in stored])

    def latent_attention(self, spec: LatentAttention) -> LoweredLatentAttention:
        return AbsorbedAttention(spec, lambda by_head: self._packed(by_head.to(self.dtype)))

    def kv_cache(self, spec: CacheSpec, blocks: int, layer: int | None = None, *, int8: bool = False) -> KVCache:
        keys = untouched(cache_shape(spec, blocks, int8), torch.int8 if int8 else self.dtype)
        return KVCache(keys, keys if spec.latent else untouched(keys.shape, keys.dtype))

    def state_cache(self, spec: CacheSpec, count: int, layer: int | None = None) -> Tensor:
        return untouched((count, spec.state_size), torch.float32, huge_pages=True)  # a state is written whole

    def program(self, max_rows: int) -> Program:
        return CpuProgram(self.kernels, max_rows)

    def attend(self, qkv: Tensor, spec: Attention, cache: KVCache, step: Step) -> Tensor:
        assert not (spec.rope or spec.query_norm or spec.key_norm)
        width, program = spec.heads.query * spec.heads.size, self.kernels.empty_program()
        sinks = None if spec.sinks is None else spec.sinks.float().view(spec.heads.query).contiguous()
        qkv = qkv.clone() if cache.keys.dtype == torch.int8 else qkv  # the kernel mixes its channels in place
        queries = address, stride = rows_of(qkv, spec.heads.qkv_width)
        target = qkv.new_empty(qkv.shape[0], width)
        rows = queries, (address + width * qkv.itemsize, stride), rows_of(target, width)
        self.kernels.add_attention(program, rows, spec, cache, sinks=address_of(sinks))
        self.kernels.run(program, qkv.shape[0], step, [spec.window])
        return target

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        width, kernels = x.shape[-1], self.kernels
        if width % SIDE or x.dtype != torch.float32 or not x.numel():  # the kernel reads whole vectors of the weight
            return apply_norm(x.float(), norm)
        assert norm.weight.shape[0] == width
        x, y, spec = x.contiguous(), x.new_zeros(x.shape), (norm.weight.data_ptr(), 0, norm.eps)
        kernels.scratch.program.normalise(x.data_ptr(), y.data_ptr(), x.numel() // width, width, spec, kernels.threads)
        return y

    def run_eagerly(self, rows: int, forward: Callable[[], Tensor]) -> Tensor:
        return native.with_standing_team(self.kernels.threads, forward) if rows <= _FEW_ROWS else forward()

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        assert logits.shape[0] == len(draws)
        kernels, vocabulary = self.kernels, logits.shape[1]
        tokens = native.sample(kernels.instruction_set, rows_of(logits, vocabulary), vocabulary, draws, kernels.threads)
        return torch.from_numpy(np.array(tokens, np.int32))
