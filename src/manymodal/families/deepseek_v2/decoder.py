"""The decoder of DeepSeek-V2 and V3: latent attention and a mixture of experts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig

from manymodal.backends.cache import CacheSpec
from manymodal.backends.ops import Backend, LatentAttention, LatentShape, Routing
from manymodal.backends.rope import Rope
from manymodal.core.checkpoint import ConfigValues
from manymodal.layers.llama import Llama, Variant
from manymodal.layers.mla import Mla
from manymodal.layers.moe import load_experts
from manymodal.layers.norm import rms_norm
from manymodal.layers.residual import Layer, MlpPart
from manymodal.layers.rotary import pairs_into_halves, rope_from_config
from manymodal.weights.store import Weights
from manymodal.weights.weight import Weight

# Published configs leave out what equals the makers' defaults, and those are not transformers' defaults.
_MAKERS_DEFAULTS: Mapping[str, Any] = {
    "vocab_size": 102400,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "use_mla": True,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": None,
    "n_shared_experts": None,
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "hidden_act": "silu",
    "attention_bias": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
_KNOWN_VALUES: Mapping[str, Sequence[object]] = {
    "hidden_act": ("silu",),
    "attention_bias": (False,),
    "scoring_func": ("softmax", "sigmoid"),
    "topk_method": ("greedy", "group_limited_greedy", "noaux_tc"),
}
_INNER_NORM_EPS = 1e-6


def with_defaults(stated: Mapping[str, Any]) -> Any:
    config = ConfigValues(**{**_MAKERS_DEFAULTS, **stated})
    rope = stated.get("rope_parameters") or stated.get("rope_scaling") or {}
    config.rope_parameters = {"rope_theta": config.rope_theta, "rope_type": rope.get("type", "default"), **rope}
    return config


def _score_scale(config: Any) -> float:
    rope = config.rope_parameters
    factor = 1 if rope["rope_type"] == "default" else rope.get("factor") or 1
    growth = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(max(1, factor))
    return growth**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)


class DeepseekV2(Llama):
    known_values = _KNOWN_VALUES
    rope_interleave = True  # a channel rotates with its neighbour

    def __init__(self, config: Any, context_length: int, *, vl: bool = False) -> None:
        prefix = "language." if vl else ""
        super().__init__(config, context_length, bodies=(f"{prefix}model",), head=f"{prefix}lm_head")
        self._is_vl = vl

    def missing_feature(self) -> str | None:
        for key, values in self.known_values.items():
            if getattr(self.config, key) not in values:
                return f"{key} = {getattr(self.config, key)}"
        return self.missing_rope_feature()

    def cache_specs(self) -> Sequence[CacheSpec]:
        if not self.config.use_mla:
            return super().cache_specs()
        return [self._latent_shape().cache_spec] * self.config.num_hidden_layers

    def variant(self) -> Variant:
        return Variant()

    def window(self, index: int) -> None:
        return None

    def rope(self, index: int) -> Rope:
        return self._rope

    def is_sparse(self, index: int) -> bool:
        config = self.config
        return (
            bool(config.n_routed_experts)
            and index >= config.first_k_dense_replace
            and not index % config.moe_layer_freq
        )

    def routing(self) -> Routing:
        """Less its bias, which is a weight."""
        config, grouped = self.config, self.config.topk_method != "greedy"
        normalise = config.norm_topk_prob and config.num_experts_per_tok > 1
        return Routing(
            config.n_routed_experts,
            config.num_experts_per_tok,
            groups=config.n_group if grouped else 1,
            chosen_groups=config.topk_group if grouped else 1,
            sigmoid=config.scoring_func == "sigmoid",
            normalise=normalise,
            # V2 either normalises or scales, and VL2 does both.
            scale=config.routed_scaling_factor if self._is_vl or not normalise else 1.0,
        )

    def mlp(self, index: int, layer: Weights, backend: Backend) -> MlpPart:
        config, norm, mlp = self.config, self.norm(layer, "post_attention_layernorm"), layer.under("mlp")
        if not self.is_sparse(index):
            return self.dense_mlp(norm, mlp, backend)
        routing = self.routing()
        if config.topk_method == "noaux_tc":
            routing = replace(routing, bias=mlp.tensor("gate.e_score_correction_bias", routing.experts))
        size = config.moe_intermediate_size
        return load_experts(
            mlp, backend, norm, routing, size, ("shared_experts", (config.n_shared_experts or 0) * size)
        )

    def layer(self, index: int, weights: Weights, backend: Backend) -> Layer:
        if not self.config.use_mla:
            return super().layer(index, weights, backend)
        return Layer(self._mla(weights, backend), self.mlp(index, weights, backend))

    @cached_property
    def _rope(self) -> Rope:
        config = self.config
        channels = config.qk_rope_head_dim if config.use_mla else self.head_size
        alike = LlamaConfig(
            head_dim=channels,
            rope_parameters=config.rope_parameters,
            max_position_embeddings=config.max_position_embeddings,
        )
        return rope_from_config(alike, channels)

    def _latent_shape(self) -> LatentShape:
        config = self.config
        sizes = config.qk_rope_head_dim, config.qk_nope_head_dim, config.v_head_dim
        return LatentShape(config.num_attention_heads, *sizes, config.kv_lora_rank)

    def _mla(self, layer: Weights, backend: Backend) -> Mla:
        weights, width, shape = layer.under("self_attn"), self.width, self._latent_shape()
        heads, rope, nope, rank = shape.heads, shape.rope_size, shape.nope_size, shape.rank
        query_rank, expand_query = self.config.q_lora_rank, None
        query = weights.matrix("q_b_proj" if query_rank else "q_proj", heads * (nope + rope), query_rank or width)
        query = query.reordered(self._rope_first(heads, nope))
        if query_rank:
            expand_query = rms_norm(weights, "q_a_layernorm", query_rank, _INNER_NORM_EPS), backend.matrix(query)
            query = weights.matrix("q_a_proj", query_rank, width)
        latent = weights.matrix("kv_a_proj_with_mqa", rank + rope, width).reordered(self._rope_first(1, rank))
        attention = LatentAttention(
            shape,
            _score_scale(self.config),
            self._rope,
            rms_norm(weights, "kv_a_layernorm", rank, _INNER_NORM_EPS),
            weights.matrix("kv_b_proj", heads * (nope + shape.value_size), rank),
        )
        return Mla(
            self.norm(layer, "input_layernorm"),
            backend.matrix(Weight.fuse([query, latent])),
            query.outputs,
            expand_query,
            backend.latent_attention(attention),
            backend.matrix(weights.matrix("o_proj", width, heads * shape.value_size)),
            shape.cache_spec,
        )

    def _rope_first(self, heads: int, others: int) -> Tensor:
        """The order of rows that puts each head's RoPE channels in front, where the kernels rotate them."""
        rows = torch.arange(heads * (others + self.config.qk_rope_head_dim)).view(heads, -1)
        rest, rotated = rows.tensor_split([others], dim=1)
        return torch.cat([pairs_into_halves(rotated, 1) if self.rope_interleave else rotated, rest], dim=1).flatten()
