"""What the loaders of speech models, embedding models and rerankers share. These take one device."""

import logging
from abc import abstractmethod

import torch

from manymodal.config.settings import ModelEntry, Settings
from manymodal.config.units import show_size
from manymodal.core.engine import Engine
from manymodal.core.errors import InsufficientMemory
from manymodal.families.base import TRUNCATE_EMBEDDING_INPUTS
from manymodal.loading import hardware
from manymodal.loading.footprint import Footprint, cache_share, weight_bytes
from manymodal.loading.loader import F, Loader
from manymodal.weights.store import Weights

log = logging.getLogger(__name__)


class SingleDeviceLoader(Loader[F]):
    engines: tuple[str, ...] = ("auto", "batched")
    quantization: str | None = None  # the entry's, if it is applied

    def __init__(self, family: F, entry: ModelEntry, settings: Settings, device: torch.device) -> None:
        super().__init__(family, entry, settings, device)
        weights = Weights.of(family.checkpoint)
        self.dtype = hardware.choose_dtype(
            entry.dtype, None if device.type == "cpu" else weights.stored_dtype(), device
        )
        self._weight_bytes = weight_bytes(weights, self.dtype).total

    def measure(self) -> Footprint:
        rooms = hardware.default_budgets(self.device, self.settings.gpu_memory_utilization)
        budget = self.settings.memory_budget or sum(rooms)
        weights, workspace = self._weight_bytes, self._workspace()
        cache = self._cache(min(cache_share(budget, self.settings, self.device), budget - weights - workspace))
        if weights + cache + workspace > budget:
            raise InsufficientMemory(
                f"{self.entry.served_name} needs {show_size(weights + cache + workspace)}: {show_size(weights)} of "
                f"weights and {show_size(cache + workspace)} to work in. The budget is {show_size(budget)}. "
                "Raise --memory-budget, or choose a smaller model or dtype."
            )
        return Footprint(weights, cache, str(self.device), budget, workspace)

    def load(self, footprint: Footprint) -> Engine:
        entry, device = self.entry, self.device
        for_chat = {
            f"--engine {entry.engine}": entry.engine not in self.engines,
            "--model-impl": entry.model_impl != "auto",
            "--quantization": entry.quantization != self.quantization,
            "--kv-cache-dtype": entry.kv_cache_dtype != "auto",
            "--tensor-parallel-size": entry.tensor_parallel_size > 1,
            "--model-option": entry.options.keys() - {TRUNCATE_EMBEDDING_INPUTS},
            "sampling": entry.sampling.model_dump(exclude_none=True),
        }
        if unused := [name for name, is_set in for_chat.items() if is_set]:
            log.warning("%s is not a chat model, so it runs without %s.", entry.served_name, ", ".join(unused))
        if device.type == "cuda":
            room = hardware.gpu_room(device, 1)
            device = torch.device("cuda", max(room, key=room.__getitem__))
        return self._engine(device, footprint, f"device {device}, {str(self.dtype).removeprefix('torch.')}")

    @abstractmethod
    def _workspace(self) -> int:
        """The bytes that activations take."""

    def _cache(self, room: int) -> int:
        return 0

    @abstractmethod
    def _engine(self, device: torch.device, footprint: Footprint, description: str) -> Engine: ...
