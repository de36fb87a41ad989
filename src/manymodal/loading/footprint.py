"""How much memory a model will take, worked out before any of it is loaded."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast, get_args

import torch

from manymodal.backends.cache import FEWEST_WINDOWS, CacheLayout
from manymodal.backends.plain.bnb import BYTES_PER_WEIGHT
from manymodal.config.settings import ModelEntry, Settings
from manymodal.config.units import show_size
from manymodal.core.errors import InsufficientMemory
from manymodal.loading import hardware
from manymodal.weights.quantized import Coding
from manymodal.weights.quantizer import IntegerQuantization, coding_for
from manymodal.weights.roles import Role, is_in_encoder, layer_of, role_of
from manymodal.weights.store import Weights

_SHORTEST_CONTEXT = 1024
_BYTES_PER_WEIGHT = {**BYTES_PER_WEIGHT, "fp8": 1}
_HEAD = re.compile(r"(lm_head|output_layer|embed_out)\.weight$")
_TABLE = re.compile(r"(embed_tokens|word_embeddings|wte)\.weight$")
_CUT_INTO_EXPERTS = re.compile(r"\.shared_experts?\.down_proj\.")

# A backend's bytes for each weight of a matrix with that coding and so many inputs, or None if it widens them.
Resident = Callable[[Coding, int], float | None]


@dataclass(frozen=True)
class Footprint:
    weights: int
    cache: int
    device: str  # "cuda" stands for all the GPUs
    budget: int  # for all the models on that device
    workspace: int = 0
    cache_bounds: tuple[int, int] = (0, 0)  # how far the cache may give way to a measured workspace, or take it over

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.workspace


class WeightBytes(NamedTuple):
    rest: int
    layers: list[int]  # the decoder's

    @property
    def total(self) -> int:
        return self.rest + sum(self.layers)


def _role_outside_layers(name: str, weights: Weights) -> Role:
    if is_in_encoder(name):
        return "other" if len(weights.stored[name].shape) == 2 else "exact"
    if _TABLE.search(name):  # it may double as the head
        return "table" if any(map(_HEAD.search, weights.stored)) else "head"
    return "head" if _HEAD.search(name) else "exact"


def _coding_of(name: str, weights: Weights, quantization: str | None) -> Coding | None:
    info = weights.stored[name]
    if info.coding or quantization not in get_args(IntegerQuantization) or not info.float_type or len(info.shape) < 2:
        return info.coding
    role = _role_outside_layers(name, weights) if layer_of(name) is None else role_of(name)
    return coding_for(cast(IntegerQuantization, quantization), role, name)


def _is_widened(name: str, coding: Coding, weights: Weights) -> bool:
    """MLA's per-head matrices are, and on a CPU so are a gate and its other half if they differ in format."""
    if coding.may_be_reordered and _CUT_INTO_EXPERTS.search(name):  # which cuts through its groups
        return True
    gate, up = (weights.stored.get(re.sub(r"\.(gate|up)_proj\.", f".{half}_proj.", name)) for half in ("gate", "up"))
    return ".kv_b_proj." in name or bool(gate and up and gate.coding != up.coding)


def weight_bytes(
    weights: Weights, dtype: torch.dtype, quantization: str | None = None, resident: Resident | None = None
) -> WeightBytes:
    """With floats in `dtype`, but for what `quantization` takes. Without `resident`, codes count as stored."""
    sizes: Counter[int | None] = Counter()
    for name, info in weights.stored.items():
        each: float = dtype.itemsize if info.float_type else info.itemsize
        if (coding := _coding_of(name, weights, quantization)) and resident:
            each = (not _is_widened(name, coding, weights) and resident(coding, info.shape[-1])) or dtype.itemsize
        elif coding:
            each = coding.bytes_per_weight
        elif info.float_type and len(info.shape) > 1 and role_of(name) == "layer":
            each = _BYTES_PER_WEIGHT.get(quantization or "", each)
        sizes[layer_of(name)] += int(info.size * each)
    return WeightBytes(
        sizes.pop(None, 0), [sizes[layer] for layer in sorted(layer for layer in sizes if layer is not None)]
    )


def measure(
    sizes: WeightBytes,
    layout: CacheLayout,
    context_length: int,
    entry: ModelEntry,
    settings: Settings,
    device: torch.device,
    engine: str,
) -> Footprint:
    """Of a chat model. Raises if it would not fit even alone."""
    rooms = hardware.default_budgets(device, settings.gpu_memory_utilization)
    if engine == "vllm":  # it takes the first GPUs
        rooms = rooms[: entry.tensor_parallel_size]
    budget = settings.memory_budget or sum(rooms)
    weights, layers = sizes.total, sizes.layers
    one_context = layout.bytes_for(context_length)
    least = one_context if entry.max_model_len else min(one_context, layout.bytes_for(_SHORTEST_CONTEXT))
    reach, workspace = budget, 0
    if device.type == "cuda":  # a larger cache is no reason to use more GPUs
        count = len(rooms) if engine == "vllm" else _devices_for(weights + least, rooms)
        reach = min(budget, sum(sorted(rooms)[-count:]))
        workspace = count * gpu_workspace(min(rooms))
        if count > 1 and layers:  # layers do not divide evenly, and accelerate keeps room for one more
            workspace += count * reach // len(layers)

    most = least
    if engine == "reference":
        cache = max(min(one_context, reach - weights - workspace), least)  # it grows only as far as a request goes
    elif entry.kv_cache_memory_bytes:
        least = most = cache = entry.kv_cache_memory_bytes
    else:
        enough = layout.bytes_for(context_length, FEWEST_WINDOWS) + layout.bytes_for_neighbours(entry.max_num_seqs)
        wanted = max(cache_share(budget, settings, device), enough)
        most = max(min(wanted, layout.most_bytes(context_length, entry.max_num_seqs)), least)
        cache = max(min(most, reach - weights - workspace), least)
    if weights + least > budget:
        source = "--gpu-memory-utilization" if device.type == "cuda" else "the memory that was free at start-up"
        raise InsufficientMemory(
            f"{entry.served_name} needs {show_size(weights + least)}: {show_size(weights)} of weights and "
            f"{show_size(least)} of {'cache' if layout.state_bytes else 'KV cache'}. "
            f"The budget is {show_size(budget)}, set by "
            f"{'--memory-budget' if settings.memory_budget else source}. "
            "Raise the budget, or choose a smaller model, dtype or max_model_len, or a quantization."
        )
    return Footprint(weights, cache, str(device), budget, min(workspace, budget - weights - cache), (least, most))


def cache_beside(peaks: Mapping[int, int], planned: Footprint, room: Mapping[int, int], layers: Sequence[int]) -> int:
    """What the measured peaks leave of the footprint, and of each GPU's room. `layers` has the GPU of each layer."""
    by_gpu = ((room[gpu] - peaks[gpu]) * len(layers) // count for gpu, count in Counter(layers).items())
    least, most = planned.cache_bounds
    return max(min(most, planned.cache + planned.workspace - sum(peaks.values()), *by_gpu), least)


def gpu_workspace(room: int) -> int:
    """What is set aside on a GPU for activations until they have been measured."""
    return min(room // 7, 4 << 30)


def _devices_for(size: int, rooms: list[int]) -> int:
    return next((count for count in range(1, len(rooms)) if sum(sorted(rooms)[-count:]) >= size), len(rooms))


def cache_share(budget: int, settings: Settings, device: torch.device) -> int:
    """Several models leave most of the budget to each other's weights. On a CPU even one leaves half to the system."""
    together = min(len(settings.models), settings.max_loaded_models or len(settings.models))
    if together > 1:
        return budget // (4 * together)
    return budget // 2 if device.type == "cpu" else budget
