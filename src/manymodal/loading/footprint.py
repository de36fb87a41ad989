"""How much memory a model will take, worked out before any of it is loaded."""

from dataclasses import dataclass

import torch

from manymodal.backends.cpu.packing import INT8_BYTES_PER_WEIGHT
from manymodal.backends.ops import BLOCK_TOKENS, blocks_for
from manymodal.backends.plain.bnb import BYTES_PER_WEIGHT
from manymodal.config.settings import ModelEntry, Settings
from manymodal.config.units import show_size
from manymodal.core.errors import InsufficientMemory
from manymodal.families.base import AnyFamily
from manymodal.families.chat import Family
from manymodal.loading import hardware
from manymodal.weights.store import Weights

_SHORTEST_CONTEXT = 1024


@dataclass(frozen=True)
class Footprint:
    weights: int
    cache: int
    device: str  # "cuda" stands for all the GPUs
    budget: int  # for all the models on that device
    workspace: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.workspace


def weight_bytes(family: AnyFamily, dtype: torch.dtype, quantization: str | None) -> tuple[int, list[int]]:
    """Of all but the decoder's layers, and of each layer."""
    checkpoint = family.checkpoint
    if not checkpoint.has_safetensors:
        stored = getattr(family.config, "dtype", None) or torch.float32
        size = sum(path.stat().st_size for path in checkpoint.folder.glob("pytorch_model*.bin"))
        return size * dtype.itemsize // stored.itemsize, []
    rest, layers = Weights(checkpoint).sizes_as(dtype)
    per_weight = {**BYTES_PER_WEIGHT, "fp8": 1, "int8": INT8_BYTES_PER_WEIGHT}.get(quantization or "", dtype.itemsize)
    is_stored_so = "quantization_config" in checkpoint.config
    return rest, layers if is_stored_so else [int(size * per_weight / dtype.itemsize) for size in layers]


def measure(
    family: Family, entry: ModelEntry, settings: Settings, device: torch.device, dtype: torch.dtype, engine: str
) -> Footprint:
    """Raises if the model would not fit even alone."""
    rooms = hardware.default_budgets(device, settings.gpu_memory_utilization)
    if engine == "vllm":  # it takes the first GPUs
        rooms = rooms[: entry.tensor_parallel_size]
    budget = settings.memory_budget or sum(rooms)
    rest, layers = weight_bytes(family, dtype, entry.quantization)
    weights = rest + sum(layers)
    block = family.cached_values_per_token() * dtype.itemsize * BLOCK_TOKENS
    one_context = blocks_for(family.context_length) * block
    least = one_context if entry.max_model_len else min(one_context, blocks_for(_SHORTEST_CONTEXT) * block)
    reach, workspace = budget, 0
    if device.type == "cuda":  # a larger cache is no reason to use more GPUs
        count = len(rooms) if engine == "vllm" else _devices_for(weights + least, rooms)
        reach = min(budget, sum(sorted(rooms)[-count:]))
        workspace = count * gpu_workspace(min(rooms))
        if count > 1 and layers:  # layers do not divide evenly, and accelerate keeps room for one more
            workspace += count * reach // len(layers)

    if engine == "reference":
        cache = max(min(one_context, reach - weights - workspace), least)  # it grows only as far as a request goes
    elif entry.kv_cache_memory_bytes:
        least = cache = entry.kv_cache_memory_bytes
    else:
        wanted = max(cache_share(budget, settings, device), one_context)
        cache = max(min(wanted, entry.max_num_seqs * one_context, reach - weights - workspace), least)
    if weights + least > budget:
        source = "--gpu-memory-utilization" if device.type == "cuda" else "the memory that was free at start-up"
        raise InsufficientMemory(
            f"{entry.served_name} needs {show_size(weights + least)}: {show_size(weights)} of weights and "
            f"{show_size(least)} of KV cache. The budget is {show_size(budget)}, set by "
            f"{'--memory-budget' if settings.memory_budget else source}. "
            "Raise the budget, or choose a smaller model, dtype or max_model_len, or a quantization."
        )
    return Footprint(weights, cache, str(device), budget, min(workspace, budget - weights - cache))


def gpu_workspace(room: int) -> int:
    """What is kept free on a GPU for activations."""
    return min(room // 7, 4 << 30)


def _devices_for(size: int, rooms: list[int]) -> int:
    return next((count for count in range(1, len(rooms)) if sum(sorted(rooms)[-count:]) >= size), len(rooms))


def cache_share(budget: int, settings: Settings, device: torch.device) -> int:
    """Several models leave most of the budget to each other's weights. On a CPU even one leaves half to the system."""
    together = min(len(settings.models), settings.max_loaded_models or len(settings.models))
    if together > 1:
        return budget // (4 * together)
    return budget // 2 if device.type == "cpu" else budget
