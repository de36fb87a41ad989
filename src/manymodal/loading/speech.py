"""Sizes and loads the speech and embedding models."""

import logging
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import torch

from manymodal.backends.choose import choose_kernels
from manymodal.config.settings import ModelEntry, Settings
from manymodal.config.units import show_size
from manymodal.core.engine import Engine
from manymodal.core.errors import InsufficientMemory, LoadError
from manymodal.engines.pooling import BatchLimits, EmbeddingEngine, EmbeddingModel, TextEncoder
from manymodal.engines.speech.engine import SpeechEngine
from manymodal.families.base import Specialist
from manymodal.families.embedding import bert
from manymodal.families.embedding.family import EmbeddingFamily
from manymodal.families.embedding.pooling import Pooler
from manymodal.families.embedding.transformers_encoder import StockEncoder
from manymodal.families.whisper.family import WhisperFamily
from manymodal.families.whisper.model import memory_dtype
from manymodal.families.whisper.rules import TimestampRules
from manymodal.loading import hardware
from manymodal.loading.engine_choice import FALLS_BACK
from manymodal.loading.footprint import Footprint, cache_share, weight_bytes
from manymodal.serving.pipeline import ServedSpecialist
from manymodal.weights.store import Weights

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Specialist[Any, Any])
_FLOAT = torch.float32.itemsize


class SpecialistLoader(ABC, Generic[F]):
    engines: tuple[str, ...] = ("auto", "batched")

    def __init__(self, family: F, entry: ModelEntry, settings: Settings, device: torch.device) -> None:
        self._family, self._entry, self._settings, self._device = family, entry, settings, device
        checkpoint = family.checkpoint
        if "quantization_config" in checkpoint.config:
            raise LoadError("Quantized speech and embedding checkpoints are not supported.")
        stored = Weights(checkpoint).stored_dtype() if checkpoint.has_safetensors else None
        self._dtype = hardware.choose_dtype(entry.dtype, None if device.type == "cpu" else stored, device)

    def measure(self) -> Footprint:
        rooms = hardware.default_budgets(self._device, self._settings.gpu_memory_utilization)
        budget = self._settings.memory_budget or sum(rooms)
        rest, layers = weight_bytes(self._family, self._dtype, None)
        weights, workspace = rest + sum(layers), self._workspace()
        cache = self._cache(min(cache_share(budget, self._settings, self._device), budget - weights - workspace))
        if weights + cache + workspace > budget:
            raise InsufficientMemory(
                f"{self._entry.served_name} needs {show_size(weights + cache + workspace)}: {show_size(weights)} of "
                f"weights and {show_size(cache + workspace)} to work in. The budget is {show_size(budget)}. "
                "Raise --memory-budget, or choose a smaller model or dtype."
            )
        return Footprint(weights, cache, str(self._device), budget, workspace)

    def load(self, footprint: Footprint) -> ServedSpecialist:
        entry = self._entry
        for_chat = {
            f"--engine {entry.engine}": entry.engine not in self.engines,
            "--quantization": entry.quantization,
            "--tensor-parallel-size": entry.tensor_parallel_size > 1,
            "--model-option": entry.options,
            "sampling": entry.sampling.model_dump(exclude_none=True),
        }
        if unused := [name for name, is_set in for_chat.items() if is_set]:
            log.warning("%s is not a chat model, so it runs without %s.", entry.served_name, ", ".join(unused))
        device = self._device
        if device.type == "cuda":
            room = hardware.gpu_room(device, 1)
            device = torch.device("cuda", max(room, key=room.__getitem__))
        engine = self._engine(device, footprint, f"device {device}, {str(self._dtype).removeprefix('torch.')}")
        return ServedSpecialist(entry.served_name, self._family, engine)

    @abstractmethod
    def _workspace(self) -> int:
        """The bytes that activations take."""

    def _cache(self, room: int) -> int:
        return 0

    @abstractmethod
    def _engine(self, device: torch.device, footprint: Footprint, description: str) -> Engine: ...


class _SpeechLoader(SpecialistLoader[WhisperFamily]):
    def _workspace(self) -> int:
        config = self._family.config
        encoding = config.max_source_positions * (20 * config.d_model + 2 * config.encoder_ffn_dim)
        per_decoder_layer = 2 * config.max_source_positions * config.d_model
        per_decoder_layer += self._family.context_length // 2 * (9 * config.d_model + config.decoder_ffn_dim)
        return (encoding + config.decoder_layers * per_decoder_layer) * _FLOAT

    def _seat_bytes(self) -> int:
        """The keys and values of one window's audio and text, and its encoding."""
        config = self._family.config
        audio = config.max_source_positions * memory_dtype(self._dtype, self._device).itemsize
        text = config.max_target_positions * self._dtype.itemsize
        return config.d_model * (2 * config.decoder_layers * (audio + text) + config.max_source_positions * _FLOAT)

    def _cache(self, room: int) -> int:
        most = min(self._entry.max_num_seqs, 8 if self._device.type == "cpu" else 32)
        seats = (self._entry.kv_cache_memory_bytes or room) // self._seat_bytes()
        return max(1, min(seats, most)) * self._seat_bytes()

    def _engine(self, device: torch.device, footprint: Footprint, description: str) -> Engine:
        family, control, seats = self._family, self._family.control, footprint.cache // self._seat_bytes()
        if not family.checkpoint.has_safetensors:
            raise LoadError("Whisper's weights must be in safetensors. Save them again with transformers.")
        kernels = choose_kernels(device, self._dtype, self._entry.kernels)
        suppressed = torch.tensor(family.suppressed, dtype=torch.long)
        return SpeechEngine(
            family.load(Weights(family.checkpoint), kernels, seats),
            TimestampRules(control.end, control.first_timestamp, control.no_speech, suppressed, family.latest_start),
            kernels,
            seats=seats,
            description=f"{description}, kernels {kernels.name}, up to {seats} windows of audio at once",
            context_length=family.context_length,
            stall_timeout=self._entry.stall_timeout,
        )


class _EmbeddingLoader(SpecialistLoader[EmbeddingFamily]):
    engines = ("auto", "batched", "reference")

    @property
    def _limits(self) -> BatchLimits:
        # On a CPU larger batches are no faster, and make a newcomer wait.
        return BatchLimits(512, 64) if self._device.type == "cpu" else BatchLimits(16_384, 512)

    @property
    def _most_tokens(self) -> int:
        return max(self._limits.tokens, self._family.context_length)

    def _workspace(self) -> int:
        return self._most_tokens * 20 * self._family.config.get_text_config().hidden_size * _FLOAT

    def _missing_from_kernels(self) -> str | None:
        checkpoint = self._family.checkpoint
        if not checkpoint.has_safetensors:
            return "weights in another format than safetensors"
        missing = bert.missing_feature(self._family.config)
        return missing or ("these tensors' names" if bert.weights_prefix(Weights(checkpoint)) is None else None)

    def _engine(self, device: torch.device, footprint: Footprint, description: str) -> Engine:
        family, recipe, entry = self._family, self._family.recipe, self._entry
        encoder: TextEncoder
        if lack := entry.engine != "reference" and self._missing_from_kernels():
            log.warning(FALLS_BACK, entry.served_name, lack)
        if lack or entry.engine == "reference":
            name, encoder = "reference", StockEncoder(family.checkpoint.folder, family.config, device, self._dtype)
        else:
            kernels, weights = choose_kernels(device, self._dtype, entry.kernels), Weights(family.checkpoint)
            name, description = "batched", f"{description}, kernels {kernels.name}"
            encoder = bert.BertEncoder(family.config, weights, kernels, self._most_tokens, self._limits.inputs)
        return EmbeddingEngine(
            EmbeddingModel(encoder, Pooler(recipe.poolings, recipe.steps, device), recipe.width, recipe.normalises),
            self._limits,
            name=name,
            description=f"{description}, {recipe.width} dimensions, inputs of up to {family.context_length:,} tokens",
            device=str(device),
            context_length=family.context_length,
            stall_timeout=entry.stall_timeout,
        )


def specialist_loader(
    family: Specialist[Any, Any], entry: ModelEntry, settings: Settings, device: torch.device
) -> SpecialistLoader[Any]:
    kind: type[SpecialistLoader[Any]] = _SpeechLoader if isinstance(family, WhisperFamily) else _EmbeddingLoader
    return kind(family, entry, settings, device)
