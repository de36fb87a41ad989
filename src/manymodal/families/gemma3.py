"""Gemma 3's text models: GeGLU, a norm after each branch too, and a rotary table for each type of layer."""

from dataclasses import replace
from functools import cached_property

from manymodal.backends.ops import Attention, Backend, Norm
from manymodal.backends.rope import Rope
from manymodal.families.llama import LlamaFamily
from manymodal.layers.llama import Llama, Variant
from manymodal.layers.norm import zero_centred
from manymodal.layers.residual import Layer
from manymodal.layers.rotary import missing_rope_feature, rope_from_config
from manymodal.weights.store import Weights


class Gemma3(Llama):
    model_types = ("gemma3_text",)
    activation_key = "hidden_activation"

    def missing_feature(self) -> str | None:
        unusual = ("use_bidirectional_attention", "final_logit_softcapping")
        return next((key for key in unusual if getattr(self.config, key)), None) or super().missing_feature()

    def missing_rope_feature(self) -> str | None:
        return next(filter(None, (missing_rope_feature(self.config, kind) for kind in self.config.layer_types)), None)

    def variant(self) -> Variant:
        return Variant(self.config.attention_bias, self.config.attention_bias, head_norms=True)

    def embedding_scale(self) -> float:
        return self.width**0.5

    @cached_property
    def _ropes(self) -> dict[str, Rope]:
        return {kind: rope_from_config(self.config, self.head_size, kind) for kind in set(self.config.layer_types)}

    def rope(self, index: int) -> Rope:
        return self._ropes[self.config.layer_types[index]]

    def attention_spec(self, index: int) -> Attention:
        return replace(super().attention_spec(index), scale=self.config.query_pre_attn_scalar**-0.5)

    def norm(self, weights: Weights, name: str, width: int | None = None) -> Norm:
        return zero_centred(super().norm(weights, name, width))

    def layer(self, index: int, weights: Weights, backend: Backend) -> Layer:
        attention = self.attention(index, weights, backend)
        mlp = self.dense_mlp(self.norm(weights, "pre_feedforward_layernorm"), weights.under("mlp"), backend)
        return Layer(
            replace(attention, post_norm=self.norm(weights, "post_attention_layernorm")),
            replace(mlp, post_norm=self.norm(weights, "post_feedforward_layernorm")),
        )


class Gemma3Family(LlamaFamily):
    architecture_class = Gemma3
