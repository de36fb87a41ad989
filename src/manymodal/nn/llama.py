"""Builds a decoder from weights in Llama's layout, which Mistral, Qwen2 and Qwen3 share."""

from dataclasses import dataclass
from typing import Any

from manymodal.kernels.interface import Attention, Heads, Kernels
from manymodal.nn.blocks import DenseFeedForward, GroupedQueryAttention, Layer
from manymodal.nn.decoder import Decoder
from manymodal.nn.rotary import FIXED_ROPE_TYPES, Rotary
from manymodal.nn.weights import Weights


@dataclass(frozen=True)
class LlamaVariant:
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False


def variant_of(config: Any) -> LlamaVariant | None:
    match config.model_type:
        case "llama":
            return LlamaVariant(config.attention_bias, config.attention_bias, config.mlp_bias)
        case "mistral":
            return LlamaVariant()
        case "qwen2":
            return LlamaVariant(qkv_bias=True)
        case "qwen3":
            return LlamaVariant(config.attention_bias, config.attention_bias, head_norms=True)
    return None


def missing_feature(config: Any, context_length: int) -> str | None:
    """What this config needs that the decoder lacks, if anything."""
    if variant_of(config) is None:
        return f"the {config.model_type} decoder"
    if config.hidden_act not in ("silu", "swish"):
        return f"the {config.hidden_act} activation"
    if (rope_type := config.rope_parameters.get("rope_type")) not in FIXED_ROPE_TYPES:
        return f"{rope_type} rotary scaling"
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "partial rotary embeddings"
    if 0 < (getattr(config, "sliding_window", None) or 0) < context_length:
        return "sliding-window attention"
    if getattr(config, "is_causal", True) is False:
        return "bidirectional attention"
    return None


def _load_layer(config: Any, variant: LlamaVariant, heads: Heads, weights: Weights, kernels: Kernels) -> Layer:
    width, inner, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
    attention, mlp = weights.under("self_attn"), weights.under("mlp")
    queries, keys = heads.query * heads.size, heads.kv * heads.size
    qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    spec = Attention(
        heads,
        scale=heads.size**-0.5,
        query_norm=attention.rms_norm("q_norm", heads.size, eps) if variant.head_norms else None,
        key_norm=attention.rms_norm("k_norm", heads.size, eps) if variant.head_norms else None,
    )
    return Layer(
        GroupedQueryAttention(
            weights.rms_norm("input_layernorm", width, eps),
            kernels.matrix(*attention.linear(qkv, width, bias=variant.qkv_bias)),
            spec,
            kernels.matrix(*attention.linear({"o_proj": width}, queries, bias=variant.out_bias)),
        ),
        DenseFeedForward(
            weights.rms_norm("post_attention_layernorm", width, eps),
            kernels.matrix(*mlp.linear({"gate_proj": inner, "up_proj": inner}, width, bias=variant.mlp_bias), "swiglu"),
            kernels.matrix(*mlp.linear({"down_proj": width}, inner, bias=variant.mlp_bias)),
        ),
    )


def load_decoder(config: Any, weights: Weights, kernels: Kernels, *, body: str, tied: bool) -> Decoder:
    """`body` is the prefix of every tensor but lm_head."""
    variant = variant_of(config)
    assert variant is not None
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_size)
    stack, shape = weights.under(body), (config.vocab_size, config.hidden_size)

    table = stack.tensor("embed_tokens.weight", *shape)
    embedding = head = kernels.matrix(table)
    if not tied or "lm_head.weight" in weights:
        # Like transformers, believe a stored head that differs over a config that says it is tied.
        stored = weights.tensor("lm_head.weight", *shape)
        head = embedding if stored.equal(table) else kernels.matrix(stored)
        del stored
    del table

    layers = [
        _load_layer(config, variant, heads, stack.under(f"layers.{index}"), kernels)
        for index in range(config.num_hidden_layers)
    ]
    final_norm = stack.rms_norm("norm", config.hidden_size, config.rms_norm_eps)
    return Decoder(kernels, embedding, Rotary.from_config(config, head_size, kernels.device), layers, final_norm, head)
