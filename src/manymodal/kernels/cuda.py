"""The plain kernels, with the two steps that loop over sequences replaced by ones that take a whole batch at once."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from manymodal.kernels.interface import NO_TOKEN, Attention, Draw, KVCache, Program
from manymodal.kernels.plain import Batch, PlainKernels, PlainProgram

_ALIGNMENT = 8  # of a head's channels, for both fused kernels
_WIDEST_FLASH_HEAD = 256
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


def _packing(batch: Batch, device: torch.device) -> Packing:
    queries, keys = [s.rows for s in batch.segments], [s.past + s.rows for s in batch.segments]
    starts = torch.tensor([[0, *itertools.accumulate(lengths)] for lengths in (queries, keys)], dtype=torch.int32)
    query_starts, key_starts = starts.to(device, non_blocking=True)
    return Packing(query_starts, key_starts, max(queries), max(keys))


class CudaProgram(PlainProgram):
    def _mix(self, queries: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> Tensor:
        """PyTorch's paged kernel needs pages of 256 tokens, so the batch's pages are gathered first."""
        device, size = queries.device, spec.heads.size
        slots, packing = batch.slots(device).every, batch.once(("packing", device), lambda: _packing(batch, device))
        keys = cache.keys[slots]
        parts = (queries, keys, keys if spec.heads.latent else cache.values[slots])
        query, key, value = (F.pad(x, (0, -size % _ALIGNMENT)) if size % _ALIGNMENT else x.contiguous() for x in parts)
        return fused_attention(query, key, value, packing, spec)[..., :size]


class CudaKernels(PlainKernels):
    name = "cuda"

    def program(self, max_rows: int) -> Program:
        return CudaProgram(self.device)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        highest, tokens = logits.max(-1)
        if any(draw.temperature for draw in draws):
            settings = torch.tensor(draws, dtype=torch.float64).to(logits.device, non_blocking=True)
            tokens = torch.where(settings[:, 0] == 0, tokens, _draw(logits - highest[:, None], settings, draws))
        return torch.where(highest.isfinite(), tokens, NO_TOKEN).tolist()


def _draw(logits: Tensor, settings: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Each row of `settings` is a Draw. Every filter comes down to a floor on the weights."""
    temperature, top_k, top_p, min_p, uniform = settings.split(1, dim=1)
    weights, last = (logits / temperature.float()).exp().nan_to_num(0), logits.shape[1] - 1
    floor = min_p.float().clamp(min=torch.finfo(torch.float32).tiny)
    if any(draw.top_k or draw.top_p < 1 for draw in draws):
        ranked = weights.sort(descending=True).values
        kth = ranked.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last).long())
        running = (ranked * (ranked >= kth)).cumsum(1)
        enough = (running < top_p * running[:, -1:]).sum(1, keepdim=True).clamp(max=last)
        floor = floor.maximum(kth).maximum(ranked.gather(1, enough) * (top_p < 1))
    kept = weights >= floor
    running = (weights * kept).cumsum(1, dtype=torch.float64)
    # A parallel sum is not quite monotonic, so the token must itself be one that was kept.
    return (kept & (running > uniform * running[:, -1:])).byte().argmax(1)
