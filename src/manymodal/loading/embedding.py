"""Sizes and loads an embedding model or a reranker."""

import logging
from typing import Any

import torch

from manymodal.backends.choose import choose_backend, resident_bytes, widened
from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.engine import Engine
from manymodal.core.errors import LoadError
from manymodal.engines.pooling import BatchLimits, EmbeddingModel, PoolingEngine, TextEncoder
from manymodal.families.embedding.text_model import PoolingFamily
from manymodal.families.embedding.transformers_encoder import UNUSED_TENSORS
from manymodal.loading.footprint import Footprint, weight_bytes
from manymodal.loading.loader import FALLS_BACK
from manymodal.loading.quantization_check import obstacle_to_transformers
from manymodal.loading.single_device import SingleDeviceLoader
from manymodal.weights.store import Weights

log = logging.getLogger(__name__)

_QUANTIZATIONS = ("int8", "int4", "bnb-8bit", "bnb-4bit")


class EmbeddingLoader(SingleDeviceLoader[PoolingFamily[Any, Any]]):
    engines = ("auto", "batched", "reference")

    def __init__(
        self, family: PoolingFamily[Any, Any], entry: ModelEntry, settings: Settings, device: torch.device
    ) -> None:
        super().__init__(family, entry, settings, device)
        weights, stored_as = Weights.of(family.checkpoint), family.checkpoint.config.get("quantization_config")
        self._encoder = "" if entry.engine == "reference" else family.own_encoder(weights)
        self._weight_bytes = (unpacked := weight_bytes(weights, self.dtype, resident=widened)).total
        if not isinstance(self._encoder, str):
            self.quantization = entry.quantization if entry.quantization in _QUANTIZATIONS and not stored_as else None
            packed = weight_bytes(
                weights, self.dtype, self.quantization, resident_bytes(device, self.dtype, entry.kernels)
            )
            self._weight_bytes = unpacked.rest + sum(packed.layers)  # tables and heads are never quantized here
        elif stored_as and (obstacle := obstacle_to_transformers(stored_as, device)):
            lack = self._encoder and f"The batched engine does not support {self._encoder}. "
            raise LoadError(f"{lack}The reference engine cannot load its quantized weights: {obstacle}")

    @property
    def _limits(self) -> BatchLimits:
        # On a CPU larger batches are no faster, and make a newcomer wait.
        return BatchLimits(512, 64) if self.device.type == "cpu" else BatchLimits(16_384, 512)

    @property
    def _most_tokens(self) -> int:
        return max(self._limits.tokens, self.family.context_length)

    def _workspace(self) -> int:
        return self._most_tokens * 20 * self.family.config.get_text_config().hidden_size * torch.float32.itemsize

    def _engine(self, device: torch.device, footprint: Footprint, description: str) -> Engine:
        family, entry, limits = self.family, self.entry, self._limits
        encoder: TextEncoder
        if isinstance(self._encoder, str):
            if self._encoder:
                log.warning(FALLS_BACK, entry.served_name, self._encoder)
            name, (encoder, pooler) = "reference", family.load_reference(device, self.dtype)
        else:
            backend = choose_backend(device, self.dtype, entry.kernels, self.quantization)
            with self._weights(UNUSED_TENSORS) as weights:
                encoder = self._encoder(
                    family.config, weights, backend, self._most_tokens, limits.inputs, family.only_token
                )
                pooler = family.load_pooler(weights, device)
            backend.self_check()
            name, description = "batched", f"{description}, kernels {backend.name}"
        inputs = "pairs" if family.tasks[0] == "rerank" else f"{family.width} dimensions, inputs"
        return PoolingEngine(
            EmbeddingModel(encoder, pooler, family.width, family.normalises),
            limits,
            name=name,
            description=f"{description}, {inputs} of up to {family.context_length:,} tokens",
            device=str(device),
            context_length=family.context_length,
            stall_timeout=entry.stall_timeout,
        )
