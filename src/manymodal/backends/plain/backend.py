"""The backend in plain PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from manymodal.backends.absorbed import AbsorbedAttention
from manymodal.backends.cache import BLOCK_TOKENS, CacheSpec, KVCache
from manymodal.backends.ops import (
    Activation,
    Attention,
    Backend,
    Draw,
    LatentAttention,
    LoweredLatentAttention,
    Matrix,
    MatrixStack,
    Norm,
    Program,
)
from manymodal.backends.plain.attention import PreparedStep, attend_by_sequence, store
from manymodal.backends.plain.matrices import PlainMatrix, PlainStack, Product
from manymodal.backends.plain.norms import apply_norm
from manymodal.backends.plain.program import PlainProgram
from manymodal.backends.plain.sampling import sample_row
from manymodal.backends.step import Step
from manymodal.weights.roles import Role, layer_of, role_of
from manymodal.weights.weight import Weight


@dataclass
class PlainBackend(Backend):
    device: torch.device
    dtype: torch.dtype
    layer_devices: Sequence[torch.device] = ()
    quantize: Callable[[Tensor], Product] | None = None
    _prepared: PreparedStep | None = None
    name = "plain"

    def _device_of(self, layer: int | None) -> torch.device:
        return self.layer_devices[layer] if layer is not None and layer < len(self.layer_devices) else self.device

    def _placed(self, values: Tensor, beside: Weight) -> Tensor:
        return values.to(self._device_of(layer_of(beside.source)), self.dtype, copy=True)

    def matrix(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none", *, role: Role | None = None
    ) -> Matrix:
        matrix = self._matrix(weight, bias, activation, role or role_of(weight.source))
        if self.on_matrix:
            self.on_matrix(weight, matrix)
        return matrix

    def _matrix(self, weight: Weight, bias: Tensor | None, activation: Activation, role: Role) -> PlainMatrix:
        values, bias = self._placed(weight.dequantize(), weight), None if bias is None else self._placed(bias, weight)
        if self.quantize and role == "layer":
            return PlainMatrix(values.new_empty(()).expand(values.shape), bias, activation, self.quantize(values))
        return PlainMatrix(values, bias, activation)

    def stack(self, experts: Sequence[Weight], activation: Activation = "none") -> MatrixStack:
        first = experts[0]
        if self.quantize:
            return PlainStack(
                [self._matrix(expert, None, activation, role_of(first.source)) for expert in experts], None
            )
        device = self._device_of(layer_of(first.source))
        stacked = torch.empty(len(experts), first.outputs, first.inputs, device=device, dtype=self.dtype)
        for place, expert in zip(stacked, experts, strict=True):
            place.copy_(expert.dequantize())
        return PlainStack([PlainMatrix(values, None, activation) for values in stacked], stacked)

    def latent_attention(self, spec: LatentAttention) -> LoweredLatentAttention:
        return AbsorbedAttention(spec, lambda by_head: PlainMatrix(self._placed(by_head, spec.expand)))

    def kv_cache(self, spec: CacheSpec, blocks: int, layer: int | None = None, *, int8: bool = False) -> KVCache:
        shape = (blocks * BLOCK_TOKENS, spec.kv_heads, spec.head_size)
        keys = torch.empty(shape, device=self._device_of(layer), dtype=torch.int8 if int8 else self.dtype)
        scales = keys.new_empty((1 if spec.latent else 2, *shape[:2], 1), dtype=torch.float32) if int8 else None
        return KVCache(keys, keys if spec.latent else torch.empty_like(keys), scales)

    def state_cache(self, spec: CacheSpec, count: int, layer: int | None = None) -> Tensor:
        return torch.empty(count, spec.state_size, device=self._device_of(layer), dtype=torch.float32)

    def program(self, max_rows: int) -> Program:
        return PlainProgram(self.device, self.attend)

    def attend(self, qkv: Tensor, spec: Attention, cache: KVCache, step: Step) -> Tensor:
        if (prepared := self._prepared) is None or prepared.step is not step:
            self._prepared = prepared = PreparedStep(step)
        queries = store(qkv.to(cache.keys.device), spec, cache, prepared)
        return attend_by_sequence(queries, spec, cache, prepared).flatten(1).to(qkv)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return apply_norm(x, norm)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        tokens = [sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)
