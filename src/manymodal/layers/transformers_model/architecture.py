"""Decides whether a transformers model can be batched, and loads it with our matrices in place of its own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
import transformers

from manymodal.backends.cache import CacheSpec
from manymodal.backends.ops import Attention, Backend, MatrixStack
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.layers.model import Architecture, Model
from manymodal.layers.transformers_model import CannotHonour
from manymodal.layers.transformers_model.matrices import Handle, PackedOperand
from manymodal.layers.transformers_model.model import TransformersModel
from manymodal.layers.transformers_model.module import PackedModule, empty_module, put
from manymodal.layers.transformers_model.names import Source, Whole, find_sources
from manymodal.layers.transformers_model.rehearsal import Findings, rehearse
from manymodal.layers.transformers_model.shortcuts import add_shortcuts
from manymodal.weights.roles import Role
from manymodal.weights.store import Weights

S = TypeVar("S", Attention, CacheSpec)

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
            module = empty_module(self._config, torch.device("cpu"))
            self._sources = find_sources(module, stored)
            self._findings = rehearse(self._config, self._context_length)
            self._check_findings(module)
        except CannotHonour as error:
            return str(error)
        except LoadError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            return f"this model, which fails when its rows are batched ({cause})"
        self.unused_tensors = list(module._keys_to_ignore_on_load_unexpected or ())
        return None

    def cache_specs(self) -> Sequence[CacheSpec]:
        return self._within_context(self._findings.cache_specs)

    def load(self, weights: Weights, backend: Backend) -> Model:
        module = empty_module(self._config, backend.device)
        has_experts = self._put_weights(module, weights, backend)
        add_shortcuts(module, backend)
        packed = PackedModule(module, backend.device)
        packed.offsets_by_row = self._findings.offsets_by_row
        specs = self._within_context(self._findings.specs)
        model = TransformersModel(backend, packed, specs, self.cache_specs(), self._findings.state_layouts)
        model.has_experts = has_experts
        return model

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

    def _tied_sources(self, module: Any, weights: Weights) -> Mapping[str, Source]:
        """Like transformers, believe a stored copy that differs over a config that says it is tied."""
        sources, shapes = dict(self._sources), module.state_dict()
        for copy, original in module.all_tied_weights_keys.items():
            found = [sources[name] for name in (original, copy) if name in sources]
            if len(found) == 1 or (found and torch.equal(*(source.tensor(weights, shapes[copy]) for source in found))):
                sources[copy] = sources[original] = found[0]
        return sources

    def _put_weights(self, module: Any, weights: Weights, backend: Backend) -> bool:
        """Says whether there are experts among them."""
        sources, uses, buffers = self._tied_sources(module, weights), self._findings.uses, dict(module.named_buffers())
        heads = [f"{name}.weight" for name, part in module.named_modules() if part is module.get_output_embeddings()]
        optional = module._keys_to_ignore_on_load_missing or ()
        operands: dict[tuple[Source, bool], PackedOperand] = {}
        for name, like in module.state_dict().items():
            if name not in sources and name in buffers and any(re.search(pattern, name) for pattern in optional):
                continue
            source, shape = sources.get(name, Whole(name)), tuple(like.shape)
            if not uses.can_be_packed(name):
                put(module, name, source.tensor(weights, like).to(backend.device, like.dtype, copy=True))
                continue
            transposed = "transposed product" in uses.of(name)
            if (source, transposed) not in operands:
                is_head = any(sources.get(head) == source for head in heads)
                role: Role | None = "head" if is_head else "table" if "lookup" in uses.of(name) else None
                matrices = source.matrices(weights, shape, transposed)
                packed = backend.stack(matrices) if len(shape) == 3 else backend.matrix(matrices[0], role=role)
                operands[source, transposed] = PackedOperand(packed, transposed, is_head)
            put(module, name, Handle.of(operands[source, transposed], shape, backend.device))
        return any(isinstance(operand.packed, MatrixStack) for operand in operands.values())
