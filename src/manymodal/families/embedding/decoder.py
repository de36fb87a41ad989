"""A decoder in Llama's layout as a text encoder: its layers with no head, and causal unless the config says not."""

import copy
from dataclasses import replace
from typing import Any

from torch import Tensor

from manymodal.backends.cache import Window
from manymodal.backends.ops import Norm
from manymodal.families.embedding.encoder import Inputs, ProgramEncoder
from manymodal.families.gemma3 import Gemma3
from manymodal.families.smollm3 import SmolLm3
from manymodal.layers.attention import SelfAttention
from manymodal.layers.llama import Llama
from manymodal.weights.store import Weights

ARCHITECTURES = {model_type: kind for kind in (Llama, Gemma3, SmolLm3) for model_type in kind.model_types}


def _is_causal(config: Any) -> bool:
    is_switched = config.model_type in Gemma3.model_types and config.use_bidirectional_attention
    return bool(getattr(config, "is_causal", True)) and not is_switched


def _as_causal(config: Any) -> Llama:
    causal = copy.deepcopy(config)
    causal.is_causal, causal.use_bidirectional_attention = True, False
    return ARCHITECTURES[config.model_type](causal, config.max_position_embeddings)


class DecoderEncoder(ProgramEncoder):
    marker = "embed_tokens.weight"

    @classmethod
    def missing_feature(cls, config: Any) -> str | None:
        return _as_causal(config).missing_feature()

    def _build(self, weights: Weights) -> Norm:
        config, architecture = self._config, _as_causal(self._config)
        self._words = self._table(weights, "embed_tokens", config.vocab_size)
        self._scale = architecture.embedding_scale()
        for index in range(config.num_hidden_layers):
            layer = architecture.layer(index, weights.under(f"layers.{index}"), self._backend)
            attention = layer.attention
            assert isinstance(attention, SelfAttention)
            spec = attention.spec
            if not _is_causal(config):  # transformers then takes the window for a radius, less the token itself
                spec = replace(spec, causal=False, window=spec.window and Window(spec.window.size + 1))
            self._add_layer(index, replace(layer, attention=replace(attention, spec=spec)), spec)
        return architecture.norm(weights, "norm")

    def _embed(self, ids: Tensor, inputs: Inputs) -> Tensor:
        return self._words[ids].float() * self._scale
