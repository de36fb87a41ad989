"""ModernBERT on our kernels: RoPE, a gated MLP, and in most layers a window to both sides."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from manymodal.backends.cache import Window
from manymodal.backends.ops import Activation, Norm
from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.families.embedding.encoder import Inputs, ProgramEncoder
from manymodal.layers.attention import SelfAttention
from manymodal.layers.mlp import Mlp
from manymodal.layers.norm import layer_norm
from manymodal.layers.residual import Layer
from manymodal.layers.rotary import missing_rope_feature, rope_from_config
from manymodal.layers.vit import LayerShape
from manymodal.weights.store import Weights

_GATED: Mapping[str, Activation] = {"gelu": "geglu_erf", "gelu_pytorch_tanh": "geglu", "silu": "swiglu"}


def modern_norm(config: Any, weights: Weights, name: str) -> Norm:
    width = config.hidden_size
    if config.norm_bias:
        return layer_norm(weights, name, width, config.norm_eps)
    return Norm(weights.tensor(f"{name}.weight", width), config.norm_eps, torch.zeros(width))


class ModernBertEncoder(ProgramEncoder):
    marker = "embeddings.tok_embeddings.weight"

    @classmethod
    def missing_feature(cls, config: Any) -> str | None:
        if config.hidden_activation not in _GATED:
            return f"the {config.hidden_activation} activation"
        return next(filter(None, (missing_rope_feature(config, kind) for kind in config.layer_types)), None)

    def _build(self, weights: Weights) -> Norm:
        config, matrix = self._config, self._backend.matrix
        width, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        shape = LayerShape(width, inner, heads, config.norm_eps, _GATED[config.hidden_activation])
        self._words = self._table(weights, "embeddings.tok_embeddings", config.vocab_size)
        self._first_norm = place_norm(modern_norm(config, weights, "embeddings.norm"), self._backend.device)
        ropes = {kind: rope_from_config(config, width // heads, kind) for kind in set(config.layer_types)}
        for index, kind in enumerate(config.layer_types):
            layer = weights.under(f"layers.{index}")
            window = Window(config.local_attention // 2 + 1) if kind == "sliding_attention" else None
            attention = SelfAttention(
                modern_norm(config, layer, "attn_norm") if index else None,
                matrix(*layer.linear({"attn.Wqkv": 3 * width}, width, bias=config.attention_bias)),
                replace(shape.attention, rope=ropes[kind], window=window),
                matrix(*layer.linear({"attn.Wo": width}, width, bias=config.attention_bias)),
            )
            mlp = Mlp(
                modern_norm(config, layer, "mlp_norm"),
                matrix(*layer.linear({"mlp.Wi": 2 * inner}, width, bias=config.mlp_bias), shape.activation),
                matrix(*layer.linear({"mlp.Wo": width}, inner, bias=config.mlp_bias)),
            )
            self._add_layer(index, Layer(attention, mlp), attention.spec)
        return modern_norm(config, weights, "final_norm")

    def _embed(self, ids: Tensor, inputs: Inputs) -> Tensor:
        return apply_norm(self._words[ids].float(), self._first_norm)
