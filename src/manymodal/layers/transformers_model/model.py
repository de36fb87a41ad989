"""The model that runs a transformers module."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.cache import CacheSpec, Window
from manymodal.backends.ops import Attention, Backend
from manymodal.backends.step import Step
from manymodal.layers.model import Model
from manymodal.layers.transformers_model.module import PackedModule
from manymodal.layers.transformers_model.recurrent import StateLayout, recur_over


class TransformersModel(Model):
    remark = "layers from transformers"

    def __init__(
        self,
        backend: Backend,
        module: PackedModule,
        specs: Sequence[Attention],
        cache_specs: Sequence[CacheSpec],
        state_layouts: Mapping[int, StateLayout],
    ) -> None:
        """The specs are those of the module's calls of attention, in order. Its mixers' cache specs follow theirs."""
        super().__init__(backend, cache_specs)
        self.module, self.attention_outside_programs, self.long_rope = module, specs, module.long_rope
        self._state_layouts = state_layouts

    def allocate(self, max_rows: int, blocks: Mapping[Window | None, int], states: int = 1) -> None:
        caches, count, layouts = (
            self._new_caches(blocks, states),
            len(self.attention_outside_programs),
            self._state_layouts,
        )
        self._caches = caches[:count]
        self._states = {number: (layouts[number], own) for number, own in zip(layouts, caches[count:], strict=True)}

    def forward(self, step: Step) -> Tensor:
        calls = zip(self.attention_outside_programs, self._caches, strict=True)

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: object, options: Mapping[str, Any]) -> Tensor:
            spec, cache = next(calls)
            if (sinks := options.get("s_aux")) is not None:
                spec = replace(spec, sinks=sinks)
            rows, size, value_size = query.shape[2], spec.heads.size, value.shape[3]
            heads = [query, key, value]
            if query.shape[3] != value_size:  # as in latent attention
                heads = [F.pad(x, (0, size - x.shape[3])) for x in heads]
            qkv = torch.cat(heads, dim=1).transpose(1, 2).reshape(rows, -1)
            mixed = self.backend.attend(qkv, spec, cache, step).view(1, rows, -1, size)
            return mixed if value_size == size else mixed[..., :value_size].contiguous()

        recur = recur_over(step, self._states)
        logits = self.backend.run_eagerly(len(step.tokens), lambda: self.module(step, attend, recur))
        assert next(calls, None) is None, "the model skipped a layer that it ran when it was loaded"
        return logits
