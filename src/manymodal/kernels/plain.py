"""The kernels in plain PyTorch: the portable path, and the definition that the native ones are tested against."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.kernels.interface import (
    BLOCK_TOKENS,
    NO_TOKEN,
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


def apply_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.bias is None:
        return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    return F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)


def place_norm(norm: Norm | None, device: torch.device) -> Norm | None:
    if norm is None:
        return None
    bias = None if norm.bias is None else norm.bias.to(device, torch.float32)
    return Norm(norm.weight.to(device, torch.float32), norm.eps, bias)


def _rotate(heads: Tensor, rotation: Rotation | None) -> Tensor:
    if rotation is None:
        return heads
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    pairs = cos.shape[-1]
    x, y, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], dim=-1)


@dataclass
class PlainMatrix(Matrix):
    weight: Tensor
    bias: Tensor | None
    activation: Activation

    def lookup(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float()

    def apply(self, x: Tensor) -> Tensor:
        y = F.linear(x.to(self.weight.dtype), self.weight, self.bias).float()
        if self.activation == "swiglu":
            gate, up = y.chunk(2, dim=-1)
            return F.silu(gate) * up
        return F.gelu(y, approximate="tanh") if self.activation == "gelu_tanh" else y


@dataclass
class _Batch:
    buffers: dict[str, Tensor]
    segments: Sequence[Segment]
    rotation: Rotation | None
    slots: list[Tensor] = field(default_factory=list)  # where each segment's tokens lie in the cache


def _attend(qkv: Tensor, spec: Attention, cache: KVCache, batch: _Batch) -> Tensor:
    heads, dtype = spec.heads, cache.keys.dtype
    queries, keys, values = qkv.unflatten(1, (-1, heads.size)).split([heads.query, heads.kv, heads.kv], dim=1)
    queries = _rotate(apply_norm(queries, spec.query_norm), batch.rotation).to(dtype)
    keys = _rotate(apply_norm(keys, spec.key_norm), batch.rotation)
    fresh = torch.cat([slots[segment.past :] for segment, slots in zip(batch.segments, batch.slots, strict=True)])
    cache.keys[fresh], cache.values[fresh] = keys.to(dtype), values.to(dtype)

    mixed = []
    for query, slots in zip(queries.split([segment.rows for segment in batch.segments]), batch.slots, strict=True):
        mask = None
        if spec.causal and len(query) > 1:
            mask = torch.ones(len(query), len(slots), dtype=torch.bool, device=qkv.device).tril(len(slots) - len(query))
        q, k, v = (x.transpose(0, 1)[None] for x in (query, cache.keys[slots], cache.values[slots]))
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale, enable_gqa=True)
        mixed.append(out[0].transpose(0, 1).flatten(1))
    return torch.cat(mixed).float()


class PlainProgram(Program):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ops: list[tuple[str, Callable[[_Batch], Tensor]]] = []

    def linear(
        self, source: str, target: str, matrix: Matrix, *, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        assert isinstance(matrix, PlainMatrix)
        norm = place_norm(norm, self._device)

        def op(batch: _Batch) -> Tensor:
            y = matrix.apply(apply_norm(batch.buffers[source], norm))
            return batch.buffers[target] + y if accumulate else y

        self._ops.append((target, op))

    def attention(self, source: str, target: str, spec: Attention, cache: KVCache) -> None:
        query_norm, key_norm = place_norm(spec.query_norm, self._device), place_norm(spec.key_norm, self._device)
        spec = replace(spec, query_norm=query_norm, key_norm=key_norm)
        self._ops.append((target, lambda batch: _attend(batch.buffers[source], spec, cache, batch)))

    def run(
        self, inputs: Mapping[str, Tensor], segments: Sequence[Segment] = (), rotation: Rotation | None = None
    ) -> Tensor:
        batch = _Batch({name: x.to(self._device, torch.float32) for name, x in inputs.items()}, segments, rotation)
        for past, rows, blocks in segments:
            slots = torch.tensor(blocks)[:, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)
            batch.slots.append(slots.flatten()[: past + rows].to(self._device))
        for target, op in self._ops:
            batch.buffers[target] = op(batch)
        return batch.buffers[self._ops[-1][0]]


def _sample_row(logits: Tensor, draw: Draw) -> int:
    highest = logits.max()
    if not highest.isfinite():
        return NO_TOKEN
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - highest) / draw.temperature).exp()
    if 0 < draw.top_k < len(weights):
        weights = weights * (weights >= weights.topk(draw.top_k).values[-1])
    floor = max(draw.min_p, torch.finfo(torch.float32).tiny)
    if draw.top_p < 1:
        # All that lies below this bound weighs less than 1 - top_p together, so it needs no sorting.
        total = float(weights.sum())
        ranked = weights[weights >= (1 - draw.top_p) * total / len(weights) / 2].sort(descending=True).values
        last = int((ranked.cumsum(0) < draw.top_p * total).sum())
        floor = max(floor, float(ranked[min(last, len(ranked) - 1)]))
    kept = (weights >= floor).nonzero()[:, 0]
    running = weights[kept].cpu().double().cumsum(0)
    return int(kept[int((running[:-1] <= draw.uniform * running[-1]).sum())])


class PlainKernels(Kernels):
    name = "plain"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def matrix(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Matrix:
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return PlainMatrix(weight.to(self.device, self.dtype), bias, activation)

    def kv_cache(self, heads: Heads, blocks: int) -> KVCache:
        shape = (blocks * BLOCK_TOKENS, heads.kv, heads.size)
        return KVCache(*(torch.empty(shape, device=self.device, dtype=self.dtype) for _ in range(2)))

    def program(self, max_rows: int) -> Program:
        return PlainProgram(self.device)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [_sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]
