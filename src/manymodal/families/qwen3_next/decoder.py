"""The decoder of Qwen3-Next and Qwen3.5: mostly gated delta nets, and gated attention in the other layers."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from manymodal.backends.cache import CacheSpec
from manymodal.backends.ops import Backend, DeltaNet, DeltaShape, Norm
from manymodal.families.qwen3_vl.decoder import Qwen3Vl
from manymodal.layers.attention import GatedAttention
from manymodal.layers.delta_net import GatedDeltaNet
from manymodal.layers.norm import rms_norm, zero_centred
from manymodal.layers.residual import Layer
from manymodal.layers.rotary import missing_rope_feature
from manymodal.weights.store import Weights
from manymodal.weights.weight import Weight

_RECURRENT = "linear_attention"
_SILU = ("silu", "swish")
_KNOWN_VALUES = {"hidden_act": _SILU, "output_gate_type": (*_SILU, None), "attn_output_gate": (True,)}


def _by_kind(groups: int, *sizes: int) -> list[Tensor]:
    """The rows of each kind, in a matrix that has so many of each for one group, then for the next, and so on."""
    return [rows.flatten() for rows in torch.arange(groups * sum(sizes)).view(groups, -1).split(list(sizes), dim=1)]


class Qwen3Next(Qwen3Vl):
    model_types = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
    usual_sections = (11, 11, 10)

    def missing_feature(self) -> str | None:
        for key, values in _KNOWN_VALUES.items():
            if (value := getattr(self.config, key, values[0])) not in values:
                return f"{key} = {value}"
        unknown = set(self.config.layer_types) - {_RECURRENT, "full_attention"}
        return f"{min(unknown)} layers" if unknown else super().missing_feature()

    def missing_rope_feature(self) -> str | None:
        return missing_rope_feature(self.config, partial=True)

    def cache_specs(self) -> Sequence[CacheSpec]:
        by_layer = zip(super().cache_specs(), self.config.layer_types, strict=True)
        return [self._delta_shape.cache_spec if kind == _RECURRENT else spec for spec, kind in by_layer]

    def norm(self, weights: Weights, name: str, width: int | None = None) -> Norm:
        return zero_centred(super().norm(weights, name, width))

    def layer(self, index: int, weights: Weights, backend: Backend) -> Layer:
        if self.config.layer_types[index] != _RECURRENT:
            return super().layer(index, weights, backend)
        return Layer(self._delta_net(weights, backend), self.mlp(index, weights, backend))

    def attention(self, index: int, layer: Weights, backend: Backend) -> GatedAttention:
        spec, weights, biased = self.attention_spec(index), layer.under("self_attn"), self.config.attention_bias
        size = spec.heads.size
        queries, keys = spec.heads.query * size, spec.heads.kv * size
        both, both_biases = weights.linear({"q_proj": 2 * queries}, self.width, bias=biased)
        kv, kv_bias = weights.linear({"k_proj": keys, "v_proj": keys}, self.width, bias=biased)
        query_rows, gate_rows = _by_kind(spec.heads.query, size, size)
        bias = None
        if both_biases is not None and kv_bias is not None:
            bias = torch.cat([both_biases[query_rows], kv_bias, both_biases[gate_rows]])
        return GatedAttention(
            self.norm(layer, "input_layernorm"),
            backend.matrix(Weight.fuse([both.reordered(query_rows), kv, both.reordered(gate_rows)]), bias),
            replace(spec, query_norm=self.norm(weights, "q_norm", size), key_norm=self.norm(weights, "k_norm", size)),
            backend.matrix(*weights.linear({"o_proj": self.width}, queries, bias=biased)),
        )

    @property
    def _delta_shape(self) -> DeltaShape:
        config = self.config
        heads = config.linear_num_key_heads, config.linear_num_value_heads
        return DeltaShape(
            *heads, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
        )

    def _delta_projections(self, weights: Weights) -> tuple[Weight, Weight]:
        """To q, k, v and z, and to b and a."""
        shape, heads = self._delta_shape, self._delta_shape.value_heads
        if self.config.model_type != "qwen3_next":
            parts = (
                {"in_proj_qkv": shape.qkv_width, "in_proj_z": shape.value_width},
                {"in_proj_b": heads, "in_proj_a": heads},
            )
            qkvz, gates = (weights.linear(outputs, self.width, bias=False)[0] for outputs in parts)
            return qkvz, gates

        def ungrouped(name: str, *sizes: int) -> Weight:
            rows = torch.cat(_by_kind(shape.key_heads, *sizes))
            return weights.matrix(name, len(rows), self.width).reordered(rows)

        served = heads // shape.key_heads  # each key head's rows come with those of its value heads
        keys, values = shape.key_size, served * shape.value_size
        return ungrouped("in_proj_qkvz", keys, keys, values, values), ungrouped("in_proj_ba", served, served)

    def _delta_net(self, layer: Weights, backend: Backend) -> GatedDeltaNet:
        weights, shape = layer.under("linear_attn"), self._delta_shape
        qkvz, gates = self._delta_projections(weights)
        spec = DeltaNet(
            shape,
            weights.tensor("conv1d.weight", shape.qkv_width, 1, shape.taps)[:, 0],
            weights.tensor("A_log", shape.value_heads).float().exp(),
            weights.tensor("dt_bias", shape.value_heads),
            rms_norm(weights, "norm", shape.value_size, self.config.rms_norm_eps),  # this one is not zero-centred
        )
        out = backend.matrix(weights.matrix("out_proj", self.width, shape.value_width))
        return GatedDeltaNet(
            self.norm(layer, "input_layernorm"), backend.matrix(qkvz), backend.matrix(gates), spec, out
        )
