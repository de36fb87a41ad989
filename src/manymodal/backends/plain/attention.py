"""Paged attention, one sequence at a time."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.cache import BLOCK_TOKENS, KVCache, Window, first_visible
from manymodal.backends.ops import Attention
from manymodal.backends.plain.norms import apply_norm
from manymodal.backends.rope import Rotation
from manymodal.backends.step import Step

T = TypeVar("T")

_QUERIES_AT_ONCE = 128  # where all their scores are held


class PreparedStep:
    """A step, and what all the layers on a device work out from it."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.extents = step.extents()
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def rotation(self, spec: Attention, device: torch.device) -> Rotation | None:
        rope = spec.rope
        return None if rope is None else self.once((rope, device), lambda: rope.at(self.step, device))

    def written_slots(self, window: Window | None, device: torch.device) -> Tensor:
        return self.once(("written", window, device), lambda: self.step.slots[window].to(device, torch.long))

    def visible_slots(self, window: Window | None, device: torch.device) -> Tensor:
        """All that some row can see, with the sequences end to end."""

        def make() -> Tensor:
            slots = []
            for table, (past, rows) in zip(self.step.block_tables[window], self.extents, strict=True):
                indices = torch.arange(first_visible(window, past), past + rows)
                slots.append(table[indices // BLOCK_TOKENS] * BLOCK_TOKENS + indices % BLOCK_TOKENS)
            return torch.cat(slots).to(device, non_blocking=True)

        return self.once(("visible", window, device), make)


def _rotate(heads: Tensor, rotation: Rotation | None) -> Tensor:
    if rotation is None:
        return heads
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    pairs = cos.shape[-1]
    x, y, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], dim=-1)


def _hadamard(heads: Tensor, size: int) -> Tensor:
    """The orthogonal transform of each `size` channels, which leaves a query's product with a key as it was."""
    heads = heads.float()
    for level in range(size.bit_length() - 1):
        first, second = heads.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        heads = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return heads * size**-0.5


def _write(cache: KVCache, side: int, slots: Tensor, heads: Tensor) -> None:
    """`side` is 0 for keys and 1 for values."""
    if cache.scales is not None:
        cache.scales[side, slots] = scales = heads.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        heads = (heads / scales).round()
    (cache.keys, cache.values)[side][slots] = heads.to(cache.keys.dtype)


def _read(cache: KVCache, side: int, slots: Tensor) -> Tensor:
    heads = (cache.keys, cache.values)[side][slots]
    return heads if cache.scales is None else heads * cache.scales[side, slots]


def store(qkv: Tensor, spec: Attention, cache: KVCache, step: PreparedStep) -> Tensor:
    """Norm and rotate, put the keys and values in the cache, and return the queries as [rows, heads, size]."""
    heads, rotation = spec.heads, step.rotation(spec, qkv.device)
    queries, keys, values = qkv.unflatten(1, (-1, heads.size)).tensor_split([heads.query, heads.query + heads.kv], 1)
    queries = _rotate(apply_norm(queries, spec.query_norm), rotation)
    if rotation and rotation.query_scale is not None:
        queries = queries * rotation.query_scale[:, None, None]
    slots = step.written_slots(spec.window, qkv.device)
    keys = _rotate(apply_norm(keys, spec.key_norm), rotation)
    if cache.scales is not None:
        queries, keys = (_hadamard(x, spec.cache_spec.hadamard_size) for x in (queries, keys))
    _write(cache, 0, slots, keys)
    if not heads.latent:
        _write(cache, 1, slots, values)
    return queries.to(cache.keys.dtype) if cache.scales is None else queries


def _mask(spec: Attention, past: int, rows: int, ahead: Tensor | None, device: torch.device) -> Tensor | None:
    if rows == 1 or not (spec.causal or spec.window):
        return None
    window, queries = spec.window, torch.arange(past, past + rows, device=device)[:, None]
    keys = torch.arange(first_visible(window, past), past + rows, device=device)
    last = queries if ahead is None else queries + ahead.to(device)[:, None]
    if window is None:
        return keys <= last
    is_near = keys // window.size == queries // window.size if window.chunked else queries - keys < window.size
    return is_near & (keys <= last if spec.causal else keys - queries < window.size)


def _attend_step_by_step(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spec: Attention) -> Tensor:
    """For what PyTorch's fused attention lacks. Each is [heads, tokens, size]."""
    k, v, mixed = k.float()[:, None], v.float()[:, None], []
    for start in range(0, q.shape[1], _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        scores = (q[:, rows].float().unflatten(0, (len(k), -1)) @ k.mT) * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * (scores / spec.soft_cap).tanh()
        if mask is not None:
            scores = scores.masked_fill(~mask[rows], -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if spec.sinks is not None:
            total = total.logaddexp(spec.sinks.to(total).view(len(k), -1, 1, 1))
        mixed.append(((scores - total).exp() @ v).flatten(0, 1))
    return torch.cat(mixed, dim=1)


def attend_by_sequence(queries: Tensor, spec: Attention, cache: KVCache, step: PreparedStep) -> Tensor:
    mixed, device, window = [], queries.device, spec.window
    seen = [past + rows - first_visible(window, past) for past, rows in step.extents]
    counts = [rows for _, rows in step.extents]
    seen_ahead = step.step.rows_seen_ahead if spec.bidirectional_media else None
    aheads = [None] * len(counts) if seen_ahead is None else seen_ahead.split(counts)
    by_sequence = queries.split(counts), step.visible_slots(window, device).split(seen), aheads
    for (past, rows), query, slots, ahead in zip(step.extents, *by_sequence, strict=True):
        mask = _mask(spec, past, rows, ahead, device)
        keys = _read(cache, 0, slots)
        q, k, v = (x.transpose(0, 1) for x in (query, keys, keys if spec.heads.latent else _read(cache, 1, slots)))
        if spec.soft_cap or spec.sinks is not None:
            out = _attend_step_by_step(q, k, v, mask, spec)
        else:
            out = F.scaled_dot_product_attention(q[None], k[None], v[None], mask, scale=spec.scale, enable_gqa=True)[0]
        mixed.append(out.transpose(0, 1))
    return torch.cat(mixed)
