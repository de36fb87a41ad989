"""The plain backend, with the two steps that loop over sequences replaced by ones that take a whole batch at once."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from manymodal.backends.cache import KVCache
from manymodal.backends.ops import Attention, Draw
from manymodal.backends.plain.attention import PreparedStep
from manymodal.backends.plain.backend import PlainBackend
from manymodal.backends.plain.sampling import sample_batch

_ALIGNMENT = 8  # of a head's channels, for both fused kernels
_WIDEST_FLASH_HEAD = 256
_KEYS_AT_ONCE = 1 << 16
_NO_MASK, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 2


class Packing(NamedTuple):
    """Where each sequence starts in the queries and in the keys, and the most that any has of each."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


def _has_flash(query: Tensor) -> bool:
    fits = query.dtype != torch.float32 and query.shape[-1] <= _WIDEST_FLASH_HEAD
    return fits and query.is_cuda and torch.cuda.get_device_capability(query.device) >= (8, 0)


def fused_attention(query: Tensor, key: Tensor, value: Tensor, packing: Packing, spec: Attention) -> Tensor:
    """Each is [tokens, heads, channels], with the sequences end to end."""
    if _has_flash(query):
        window = (-1, 0) if spec.causal else (-1, -1)
        mixed = varlen_attn(query, key, value, *packing, scale=spec.scale, window_size=window, enable_gqa=True)
        assert isinstance(mixed, Tensor)
        return mixed
    # The memory-efficient kernel also takes float32, older GPUs and MLA's wide head, but wants a key for each head.
    key, value = (x[:, :, None].expand(-1, -1, query.shape[1] // x.shape[1], -1).flatten(1, 2) for x in (key, value))
    mask = _CAUSAL_FROM_BOTTOM_RIGHT if spec.causal else _NO_MASK
    return torch.ops.aten._efficient_attention_forward(
        query[None], key[None], value[None], None, *packing, 0.0, mask, scale=spec.scale
    )[0][0]


class _Group(NamedTuple):
    queries: slice
    keys: slice
    packing: Packing


def _groups(step: PreparedStep, device: torch.device) -> list[_Group]:
    """Usually one. A prefix is gathered once for each sequence that shares it, so the keys can outgrow the cache."""
    runs: list[list[tuple[int, int]]] = [[]]
    for past, rows in step.extents:
        if runs[-1] and past + rows + sum(keys for _, keys in runs[-1]) > _KEYS_AT_ONCE:
            runs.append([])
        runs[-1].append((rows, past + rows))
    groups, first_query, first_key = [], 0, 0
    for run in runs:
        queries, keys = zip(*run, strict=True)
        starts = torch.tensor([[0, *itertools.accumulate(lengths)] for lengths in (queries, keys)], dtype=torch.int32)
        query_starts, key_starts = starts.to(device, non_blocking=True)
        rows_of, keys_of = slice(first_query, first_query + sum(queries)), slice(first_key, first_key + sum(keys))
        groups.append(_Group(rows_of, keys_of, Packing(query_starts, key_starts, max(queries), max(keys))))
        first_query, first_key = rows_of.stop, keys_of.stop
    return groups


def _aligned(x: Tensor) -> Tensor:
    return F.pad(x, (0, missing)) if (missing := -x.shape[-1] % _ALIGNMENT) else x.contiguous()


class CudaBackend(PlainBackend):
    name = "cuda"
    cheap_rows = 8

    def _mix(self, queries: Tensor, spec: Attention, cache: KVCache, step: PreparedStep) -> Tensor:
        """PyTorch's paged kernel needs pages of 256 tokens, so the batch's pages are gathered first."""
        if spec.window or spec.soft_cap or spec.sinks is not None:
            return super()._mix(queries, spec, cache, step)
        device, mixed = queries.device, []
        for group in step.once(("groups", device), lambda: _groups(step, device)):
            slots = step.visible_slots(None, device)[group.keys]
            key = _aligned(cache.keys[slots])
            value = key if spec.heads.latent else _aligned(cache.values[slots])
            mixed.append(fused_attention(_aligned(queries[group.queries]), key, value, group.packing, spec))
        return (torch.cat(mixed) if len(mixed) > 1 else mixed[0])[..., : spec.heads.size]

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return sample_batch(logits, draws)
