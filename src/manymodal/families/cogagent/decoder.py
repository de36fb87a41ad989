"""ChatGLM's decoder, which CogAgent uses."""

from typing import Any

import torch
from torch import Tensor

from manymodal.backends.ops import Attention, Heads, Kernels
from manymodal.layers.attention import DenseFeedForward, GroupedQueryAttention, Layer
from manymodal.layers.decoder import Decoder
from manymodal.layers.rotary import Rotary, pairs_into_halves, plain_frequencies
from manymodal.weights.store import Weights

_ASSUMED = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "add_qkv_bias": True,
    "multi_query_attention": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
}


def missing_feature(config: Any) -> str | None:
    return next(
        (f"{key} = {not value}" for key, value in _ASSUMED.items() if getattr(config, key, value) != value), None
    )


def _in_halves(rows: Tensor, heads: Heads) -> Tensor:
    """Fused q, k and v rows whose rotary half turns neighbouring channels, in the kernels' pairing."""
    turned, values = rows.unflatten(0, (-1, heads.size)).split([heads.query + heads.kv, heads.kv])
    rotary, still = turned.chunk(2, dim=1)
    return torch.cat([torch.cat([pairs_into_halves(rotary, 1), still], dim=1), values]).flatten(0, 1)


def _load_layer(config: Any, weights: Weights, kernels: Kernels) -> Layer:
    width, inner, eps = config.hidden_size, config.ffn_hidden_size, config.layernorm_epsilon
    heads = Heads(config.num_attention_heads, config.multi_query_group_num, config.kv_channels)
    qkv = weights.tensor("self_attention.query_key_value.weight", heads.qkv_width, width)
    bias = weights.tensor("self_attention.query_key_value.bias", heads.qkv_width).clone()
    if config.original_rope:
        qkv, bias = _in_halves(qkv, heads), _in_halves(bias, heads)
    return Layer(
        GroupedQueryAttention(
            weights.rms_norm("input_layernorm", width, eps),
            kernels.matrix(qkv, bias),
            Attention(heads, scale=heads.size**-0.5),
            kernels.matrix(weights.tensor("self_attention.dense.weight", width, heads.query * heads.size)),
        ),
        DenseFeedForward(
            weights.rms_norm("post_attention_layernorm", width, eps),
            kernels.matrix(weights.tensor("mlp.dense_h_to_4h.weight", 2 * inner, width), None, "swiglu"),
            kernels.matrix(weights.tensor("mlp.dense_4h_to_h.weight", width, inner)),
        ),
    )


def load_decoder(config: Any, weights: Weights, kernels: Kernels) -> Decoder:
    stack, shape = weights.under("encoder"), (config.padded_vocab_size, config.hidden_size)
    frequencies = plain_frequencies(10000 * config.rope_ratio, config.kv_channels // 2)
    return Decoder(
        kernels,
        embedding=kernels.unquantized().matrix(weights.tensor("embedding.word_embeddings.weight", *shape)),
        rotary=Rotary(frequencies.to(kernels.device)),
        layers=[
            _load_layer(config, stack.under(f"layers.{index}"), kernels.for_layer(index))
            for index in range(config.num_layers)
        ],
        final_norm=stack.rms_norm("final_layernorm", config.hidden_size, config.layernorm_epsilon),
        head=kernels.for_head().matrix(weights.tensor("output_layer.weight", *shape)),
    )
