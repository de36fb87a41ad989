"""Decides whether a transformers model can be batched, and loads it with our matrices in place of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
import transformers

from manymodal.backends.cache import CacheSpec
from manymodal.backends.ops import Attention, Backend
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.layers.model import Architecture, Model
from manymodal.layers.transformers_model import CannotHonour, described
from manymodal.layers.transformers_model.filling import put_weights
from manymodal.layers.transformers_model.model import TransformersModel
from manymodal.layers.transformers_model.module import PackedModule, empty_module
from manymodal.layers.transformers_model.names import find_sources
from manymodal.layers.transformers_model.rehearsal import Findings, rehearse
from manymodal.layers.transformers_model.shortcuts import add_shortcuts
from manymodal.weights.store import Weights

S = TypeVar("S", Attention, CacheSpec)

_CPU = torch.device("cpu")
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")
_OTHER_LAYERS = ("linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding", "moe", "mlp", "dummy")
_MOST_UNPACKED = 0.1  # of the weights; they would be float32, outside the budget and any quantization


class TransformersArchitecture(Architecture):
    _findings: Findings

    def __init__(self, checkpoint: Checkpoint, context_length: int) -> None:
        self._checkpoint, self._context_length = checkpoint, context_length

    def missing_feature(self) -> str | None:
        stored = Weights.of(self._checkpoint).stored
        try:
            self._config = transformers.AutoConfig.from_pretrained(self._checkpoint.folder, trust_remote_code=False)
            self._check_layer_types()
            module = self.empty_module(_CPU)
            self._sources = find_sources(module, stored)
            self._findings = rehearse(self.empty_module(_CPU), self._context_length)
            self._check_findings(module)
        except CannotHonour as error:
            return str(error)
        except LoadError:
            raise
        except Exception as error:
            return f"this model, which fails when its rows are batched ({described(error)})"
        self.unused_tensors = list(module._keys_to_ignore_on_load_unexpected or ())
        return None

    def cache_specs(self) -> Sequence[CacheSpec]:
        return self._within_context(self._findings.cache_specs)

    def load(self, weights: Weights, backend: Backend) -> Model:
        module = self.empty_module(backend.device)
        has_experts = put_weights(module, self._sources, self._findings.uses, weights, backend)
        add_shortcuts(module, backend)
        packed = PackedModule(module, backend.device)
        packed.offsets_by_row = self._findings.offsets_by_row
        specs = self._within_context(self.attention_specs())
        model = TransformersModel(backend, packed, specs, self.cache_specs(), self._findings.state_layouts)
        model.has_experts = has_experts
        return model

    def empty_module(self, device: torch.device) -> Any:
        return empty_module(self._config, device)

    def attention_specs(self) -> Sequence[Attention]:
        return self._findings.specs

    def _check_layer_types(self) -> None:
        for kind in getattr(self._config.get_text_config(), "layer_types", None) or ():
            if kind not in (*_ATTENTION_LAYERS, *_OTHER_LAYERS):
                raise CannotHonour(f"{kind} layers")

    def _check_findings(self, module: Any) -> None:
        config, specs, uses = self._config.get_text_config(), self._findings.specs, self._findings.uses
        # transformers then drops old keys from its cache, which a short rehearsal does not show.
        is_uniform = not getattr(config, "layer_types", None)
        window = getattr(config, "sliding_window", None) or self._context_length
        if is_uniform and window < self._context_length and not all(spec.window for spec in specs):
            raise CannotHonour("a sliding window that its mask does not have")
        sizes = {name: parameter.numel() for name, parameter in module.named_parameters()}
        unpacked = {name: size for name, size in sizes.items() if uses.of(name) and not uses.can_be_packed(name)}
        if sum(unpacked.values()) > _MOST_UNPACKED * sum(sizes.values()):
            raise CannotHonour(f"the way in which it uses {max(unpacked, key=unpacked.__getitem__)}")

    def _within_context(self, specs: Sequence[S]) -> list[S]:
        return [replace(spec, window=spec.window and spec.window.within(self._context_length)) for spec in specs]
