"""How much memory a model will take, worked out before any of it is loaded."""

from dataclasses import dataclass

import torch

from manymodal.core.errors import InsufficientMemory
from manymodal.engines.batched.sequence import blocks_for
from manymodal.families.base import Family
from manymodal.kernels.interface import BLOCK_TOKENS
from manymodal.nn.weights import Weights
from manymodal.runtime import hardware
from manymodal.runtime.settings import ModelEntry, Settings
from manymodal.runtime.units import show_size

_SHORTEST_CONTEXT = 1024


@dataclass(frozen=True)
class Footprint:
    weights: int
    cache: int
    device: str
    budget: int  # for all the models on that device

    @property
    def total(self) -> int:
        return self.weights + self.cache


def _weight_bytes(family: Family, dtype: torch.dtype) -> int:
    checkpoint = family.checkpoint
    if checkpoint.has_safetensors:
        return Weights(checkpoint).size_as(dtype)
    stored = getattr(family.config, "dtype", None) or torch.float32
    return (
        sum(p.stat().st_size for p in checkpoint.folder.glob("pytorch_model*.bin")) * dtype.itemsize // stored.itemsize
    )


def measure(
    family: Family, entry: ModelEntry, settings: Settings, device: torch.device, dtype: torch.dtype, *, batched: bool
) -> Footprint:
    """Raises if the model would not fit even alone."""
    budget = settings.memory_budget or hardware.default_budget(device)
    weights = _weight_bytes(family, dtype)
    block = family.cached_values_per_token() * dtype.itemsize * BLOCK_TOKENS
    one_context = blocks_for(family.context_length) * block
    if not batched:
        least = cache = one_context
    elif entry.kv_cache_memory_bytes:
        least = cache = entry.kv_cache_memory_bytes
    else:
        least = one_context if entry.max_model_len else min(one_context, blocks_for(_SHORTEST_CONTEXT) * block)
        # A lone model's cache may take half of the budget. Several leave more of it to each other's weights.
        together = min(len(settings.models), settings.max_loaded_models or len(settings.models))
        share = budget // (4 * together if together > 1 else 2)
        cache = min(max(share, one_context), entry.max_num_seqs * one_context, budget - weights)
    if weights + least > budget:
        source = "--memory-budget" if settings.memory_budget else f"the memory that was free on {device} at start-up"
        raise InsufficientMemory(
            f"{entry.served_name} needs {show_size(weights + least)}: {show_size(weights)} of weights and "
            f"{show_size(least)} of KV cache. The budget is {show_size(budget)}, set by {source}. "
            "Raise the budget, or choose a smaller model, dtype or max_model_len."
        )
    return Footprint(weights, cache, str(device), budget)
