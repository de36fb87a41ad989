"""The kernels in plain PyTorch: the portable path, and the definition that the native ones are tested against."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.ops import (
    BLOCK_TOKENS,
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
from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.backends.plain.sampling import sample_row

T = TypeVar("T")
Product = Callable[[Tensor], Tensor]

_ROWS_AT_ONCE = 4096


def _rotate(heads: Tensor, rotation: Rotation | None) -> Tensor:
    if rotation is None:
        return heads
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    pairs = cos.shape[-1]
    x, y, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], dim=-1)


@dataclass
class PlainMatrix(Matrix):
    weight: Tensor  # empty if it is quantized
    bias: Tensor | None
    activation: Activation
    quantized: Product | None = None

    def lookup(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float()

    def apply(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if self.weight.ndim == 3:
            return torch.einsum("rgi,goi->rgo", x.unflatten(1, (len(self.weight), -1)), self.weight).flatten(1).float()
        if self.quantized:
            y = self.quantized(x).float() + (0 if self.bias is None else self.bias)
        else:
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


class Slots(NamedTuple):
    """Places in the cache, with the segments end to end."""

    every: Tensor
    fresh: Tensor  # those that this batch writes


@dataclass
class Batch:
    buffers: dict[str, Tensor]
    segments: Sequence[Segment]
    rotation: Rotation | None
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """For what all the layers on a device share."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def read(self, name: str, device: torch.device) -> Tensor:
        self.buffers[name] = self.buffers[name].to(device)
        return self.buffers[name]

    def rotation_on(self, device: torch.device) -> Rotation | None:
        if (rotation := self.rotation) is None:
            return None
        return self.once(("rotation", device), lambda: Rotation(*(x if x is None else x.to(device) for x in rotation)))  # type: ignore[arg-type]

    def slots(self, device: torch.device) -> Slots:
        def make() -> Slots:
            every, fresh = [], []
            for past, rows, blocks in self.segments:
                slots = (torch.tensor(blocks)[:, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)).flatten()
                every.append(slots[: past + rows])
                fresh.append(slots[past : past + rows])
            return Slots(*(torch.cat(parts).to(device, non_blocking=True) for parts in (every, fresh)))

        return self.once(("slots", device), make)


def _store(qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> Tensor:
    """Norm and rotate, put the keys and values in the cache, and return the queries."""
    heads, dtype, rotation = spec.heads, cache.keys.dtype, batch.rotation_on(qkv.device)
    queries, keys, values = qkv.unflatten(1, (-1, heads.size)).tensor_split([heads.query, heads.query + heads.kv], 1)
    queries = _rotate(apply_norm(queries, spec.query_norm), rotation)
    if rotation and rotation.query_scale is not None:
        queries = queries * rotation.query_scale[:, None, None]
    fresh = batch.slots(qkv.device).fresh
    cache.keys[fresh] = _rotate(apply_norm(keys, spec.key_norm), rotation).to(dtype)
    if not heads.latent:
        cache.values[fresh] = values.to(dtype)
    return queries.to(dtype)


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
        self._ops: list[tuple[str, Callable[[Batch], Tensor]]] = []

    def linear(
        self, source: str, target: str, matrix: Matrix, *, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        assert isinstance(matrix, PlainMatrix)
        device = matrix.weight.device
        norm = place_norm(norm, device)

        def op(batch: Batch) -> Tensor:
            x = batch.read(source, device)
            y = matrix.apply(apply_norm(x[:_ROWS_AT_ONCE], norm))
            if len(x) > _ROWS_AT_ONCE:  # a large picture, whose intermediate results would take gigabytes
                first, y = y, y.new_empty(len(x), y.shape[1])
                y[:_ROWS_AT_ONCE] = first
                for start in range(_ROWS_AT_ONCE, len(x), _ROWS_AT_ONCE):
                    rows = slice(start, start + _ROWS_AT_ONCE)
                    y[rows] = matrix.apply(apply_norm(x[rows], norm))
            return batch.read(target, device) + y if accumulate else y

        self._ops.append((target, op))

    def add_normed(self, source: str, target: str, norm: Norm) -> None:
        placed = place_norm(norm, self._device)
        self._ops.append((target, lambda batch: batch.buffers[target] + apply_norm(batch.buffers[source], placed)))

    def attention(self, source: str, target: str, spec: Attention, cache: KVCache, *, keys: str | None = None) -> None:
        query_norm, key_norm = (place_norm(norm, cache.keys.device) for norm in (spec.query_norm, spec.key_norm))
        spec = replace(spec, query_norm=query_norm, key_norm=key_norm)

        def op(batch: Batch) -> Tensor:
            qkv = batch.buffers[source]
            queries = _store(torch.cat([qkv, batch.buffers[keys]], dim=1) if keys else qkv, spec, cache, batch)
            return self._mix(queries, spec, cache, batch).flatten(1).float()

        self._ops.append((target, op))

    def _mix(self, queries: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> Tensor:
        mixed, device = [], queries.device
        places = batch.slots(device).every.split([segment.past + segment.rows for segment in batch.segments])
        for query, slots in zip(queries.split([segment.rows for segment in batch.segments]), places, strict=True):
            mask = None
            if spec.causal and len(query) > 1:
                mask = torch.ones(len(query), len(slots), dtype=torch.bool, device=device).tril(len(slots) - len(query))
            q, k, v = (x.transpose(0, 1)[None] for x in (query, cache.keys[slots], cache.values[slots]))
            out = F.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale, enable_gqa=True)
            mixed.append(out[0].transpose(0, 1))
        return torch.cat(mixed)

    def experts(
        self, hidden: str, logits: str, routing: Routing, up: Sequence[Matrix], down: Sequence[Matrix], norm: Norm
    ) -> None:
        layers = cast(list[tuple[PlainMatrix, PlainMatrix]], list(zip(up, down, strict=True)))
        device = layers[0][0].weight.device
        placed = place_norm(norm, device)
        routing = replace(routing, bias=None if routing.bias is None else routing.bias.to(device))

        def op(batch: Batch) -> Tensor:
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
        batch = Batch({name: x.to(self._device, torch.float32) for name, x in inputs.items()}, segments, rotation)
        for target, op in self._ops:
            batch.buffers[target] = op(batch)
        return batch.read(self._ops[-1][0], self._device)


@dataclass
class PlainKernels(Kernels):
    device: torch.device
    dtype: torch.dtype
    layer_devices: Sequence[torch.device] = ()
    quantize_layers: Callable[[Tensor], Product] | None = None
    _quantize: Callable[[Tensor], Product] | None = None
    name = "plain"

    def for_layer(self, index: int) -> Kernels:
        device = self.layer_devices[index] if self.layer_devices else self.device
        return replace(self, device=device, _quantize=self.quantize_layers)

    def unquantized(self) -> Kernels:
        return replace(self, _quantize=None)

    def matrix(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Matrix:
        # Copies, because these may be windows on a file that can change under us.
        weight = weight.to(self.device, self.dtype, copy=True)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if self._quantize and weight.ndim == 2:
            return PlainMatrix(weight.new_empty(0, 0), bias, activation, self._quantize(weight))
        return PlainMatrix(weight, bias, activation)

    def kv_cache(self, heads: Heads, blocks: int) -> KVCache:
        shape = (blocks * BLOCK_TOKENS, heads.kv, heads.size)
        keys = torch.empty(shape, device=self.device, dtype=self.dtype)
        return KVCache(keys, keys if heads.latent else torch.empty_like(keys))

    def program(self, max_rows: int) -> Program:
        return PlainProgram(self.device)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]
