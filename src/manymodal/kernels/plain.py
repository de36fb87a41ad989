"""The kernels in plain PyTorch: the portable path, and the definition that the native ones are tested against."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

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
    Routing,
    Segment,
)


def apply_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if skipped := x.shape[-1] - len(norm.weight):
        return torch.cat([x[..., :skipped], apply_norm(x[..., skipped:], norm)], dim=-1)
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
        x = x.to(self.weight.dtype)
        if self.weight.ndim == 3:
            return torch.einsum("rgi,goi->rgo", x.unflatten(1, (len(self.weight), -1)), self.weight).flatten(1).float()
        y = F.linear(x, self.weight, self.bias).float()
        match self.activation:
            case "swiglu":
                gate, up = y.chunk(2, dim=-1)
                return F.silu(gate) * up
            case "gelu":
                return F.gelu(y)
            case "gelu_tanh":
                return F.gelu(y, approximate="tanh")
            case "quick_gelu":
                return y * (1.702 * y).sigmoid()
        return y


@dataclass
class _Batch:
    buffers: dict[str, Tensor]
    segments: Sequence[Segment]
    rotation: Rotation | None
    slots: list[Tensor] = field(default_factory=list)  # where each segment's tokens lie in the cache


def _attend(qkv: Tensor, spec: Attention, cache: KVCache, batch: _Batch) -> Tensor:
    heads, dtype = spec.heads, cache.keys.dtype
    queries, keys, values = qkv.unflatten(1, (-1, heads.size)).tensor_split([heads.query, heads.query + heads.kv], 1)
    queries = _rotate(apply_norm(queries, spec.query_norm), batch.rotation)
    if batch.rotation and batch.rotation.query_scale is not None:
        queries = queries * batch.rotation.query_scale[:, None, None]
    fresh = torch.cat([slots[segment.past :] for segment, slots in zip(batch.segments, batch.slots, strict=True)])
    cache.keys[fresh] = _rotate(apply_norm(keys, spec.key_norm), batch.rotation).to(dtype)
    if not heads.latent:
        cache.values[fresh] = values.to(dtype)

    mixed, lengths = [], [segment.rows for segment in batch.segments]
    for query, slots in zip(queries.to(dtype).split(lengths), batch.slots, strict=True):
        mask = None
        if spec.causal and len(query) > 1:
            mask = torch.ones(len(query), len(slots), dtype=torch.bool, device=qkv.device).tril(len(slots) - len(query))
        q, k, v = (x.transpose(0, 1)[None] for x in (query, cache.keys[slots], cache.values[slots]))
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale, enable_gqa=True)
        mixed.append(out[0].transpose(0, 1).flatten(1))
    return torch.cat(mixed).float()


def _route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, the shared ones last."""
    routed = logits[:, : routing.experts]
    scores = routed.sigmoid() if routing.sigmoid else routed.softmax(-1)
    merits = scores if routing.bias is None else scores + routing.bias.to(scores)
    if routing.groups > 1:
        grouped = merits.unflatten(1, (routing.groups, -1))
        ratings = grouped.topk(1 if routing.bias is None else 2).values.sum(-1)
        losers = torch.ones_like(ratings, dtype=torch.bool).scatter(1, ratings.topk(routing.chosen_groups).indices, 0)
        merits = grouped.masked_fill(losers[..., None], -torch.inf).flatten(1)
    experts = merits.topk(routing.chosen).indices
    weights = scores.gather(1, experts)
    weights = weights * routing.scale / (weights.sum(-1, keepdim=True) + 1e-20 if routing.normalise else 1)
    shared = torch.arange(routing.shared, device=logits.device).expand(len(logits), -1) + routing.experts
    gate = logits[:, routing.experts :].sigmoid() if routing.gated_shared else logits.new_ones(1, 1)
    return torch.cat([experts, shared], dim=1), torch.cat([weights, gate.expand_as(shared)], dim=1)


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

    def add_normed(self, source: str, target: str, norm: Norm) -> None:
        placed = place_norm(norm, self._device)
        self._ops.append((target, lambda batch: batch.buffers[target] + apply_norm(batch.buffers[source], placed)))

    def attention(self, source: str, target: str, spec: Attention, cache: KVCache, *, keys: str | None = None) -> None:
        query_norm, key_norm = place_norm(spec.query_norm, self._device), place_norm(spec.key_norm, self._device)
        spec = replace(spec, query_norm=query_norm, key_norm=key_norm)

        def op(batch: _Batch) -> Tensor:
            qkv = batch.buffers[source]
            return _attend(torch.cat([qkv, batch.buffers[keys]], dim=1) if keys else qkv, spec, cache, batch)

        self._ops.append((target, op))

    def experts(
        self, hidden: str, logits: str, routing: Routing, up: Sequence[Matrix], down: Sequence[Matrix], norm: Norm
    ) -> None:
        placed = place_norm(norm, self._device)
        layers = cast(list[tuple[PlainMatrix, PlainMatrix]], list(zip(up, down, strict=True)))

        def op(batch: _Batch) -> Tensor:
            x, total = apply_norm(batch.buffers[hidden], placed), batch.buffers[hidden].clone()
            experts, weights = _route(batch.buffers[logits], routing)
            places = experts.flatten().argsort().split(experts.flatten().bincount(minlength=len(layers)).tolist())
            for (first, second), place in zip(layers, places, strict=True):
                if len(place):
                    rows = place // experts.shape[1]
                    total.index_add_(0, rows, second.apply(first.apply(x[rows])) * weights.flatten()[place, None])
            return total

        self._ops.append((hidden, op))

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
        # A copy, because `weight` may be a window on a file that can change under us.
        return PlainMatrix(weight.to(self.device, self.dtype, copy=True), bias, activation)

    def kv_cache(self, heads: Heads, blocks: int) -> KVCache:
        shape = (blocks * BLOCK_TOKENS, heads.kv, heads.size)
        keys = torch.empty(shape, device=self.device, dtype=self.dtype)
        return KVCache(keys, keys if heads.latent else torch.empty_like(keys))

    def program(self, max_rows: int) -> Program:
        return PlainProgram(self.device)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [_sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]
