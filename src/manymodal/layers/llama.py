"""Builds a decoder from weights in Llama's layout, which Mistral and the Qwens from Qwen2 on share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from manymodal.backends.ops import Attention, Heads, Kernels, Routing
from manymodal.layers.attention import FeedForwardPart, GroupedQueryAttention, Layer
from manymodal.layers.decoder import Decoder
from manymodal.layers.moe import load_dense, load_experts
from manymodal.layers.rotary import FIXED_ROPE_TYPES, Rotary
from manymodal.weights.store import Weights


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
        case "qwen2" | "qwen2_moe" | "qwen2_vl_text":
            return LlamaVariant(qkv_bias=getattr(config, "qkv_bias", True))
        case "qwen3" | "qwen3_moe":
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


def load_attention(config: Any, variant: LlamaVariant, weights: Weights, kernels: Kernels) -> GroupedQueryAttention:
    width, eps, attention = config.hidden_size, config.rms_norm_eps, weights.under("self_attn")
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_size(config))
    queries, keys = heads.query * heads.size, heads.kv * heads.size
    qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    spec = Attention(
        heads,
        scale=heads.size**-0.5,
        query_norm=attention.rms_norm("q_norm", heads.size, eps) if variant.head_norms else None,
        key_norm=attention.rms_norm("k_norm", heads.size, eps) if variant.head_norms else None,
    )
    return GroupedQueryAttention(
        weights.rms_norm("input_layernorm", width, eps),
        kernels.matrix(*attention.linear(qkv, width, bias=variant.qkv_bias)),
        spec,
        kernels.matrix(*attention.linear({"o_proj": width}, queries, bias=variant.out_bias)),
    )


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _load_feed_forward(config: Any, index: int, bias: bool, weights: Weights, kernels: Kernels) -> FeedForwardPart:
    experts = getattr(config, "num_experts", 0) if config.model_type.endswith("_moe") else 0
    if not experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return load_dense(config, weights, kernels, bias=bias)
    shared_width = getattr(config, "shared_expert_intermediate_size", 0)
    routing = Routing(
        experts, config.num_experts_per_tok, normalise=config.norm_topk_prob, gated_shared=shared_width > 0
    )
    return load_experts(config, routing, ("shared_expert", shared_width), weights, kernels)


def assemble(
    config: Any,
    weights: Weights,
    kernels: Kernels,
    load_layer: Callable[[int, Weights, Kernels], Layer],
    rotary: Rotary,
    *,
    body: str,
    tied: bool,
) -> Decoder:
    """`body` is the prefix of every tensor but lm_head."""
    stack, shape = weights.under(body), (config.vocab_size, config.hidden_size)
    # Like transformers, believe a stored head that differs over a config that says it is tied.
    if tied and "lm_head.weight" in weights:
        tied = weights.tensor("lm_head.weight", *shape).equal(stack.tensor("embed_tokens.weight", *shape))
    embedding = (kernels.for_head() if tied else kernels.unquantized()).matrix(
        stack.tensor("embed_tokens.weight", *shape)
    )
    head = embedding if tied else kernels.for_head().matrix(weights.tensor("lm_head.weight", *shape))
    layers = [
        load_layer(index, stack.under(f"layers.{index}"), kernels.for_layer(index))
        for index in range(config.num_hidden_layers)
    ]
    final_norm = stack.rms_norm("norm", config.hidden_size, config.rms_norm_eps)
    return Decoder(kernels, embedding, rotary, layers, final_norm, head)


def load_decoder(config: Any, weights: Weights, kernels: Kernels, *, body: str, tied: bool) -> Decoder:
    variant = variant_of(config)
    assert variant is not None

    def load_layer(index: int, layer: Weights, kernels: Kernels) -> Layer:
        attention = load_attention(config, variant, layer, kernels)
        return Layer(attention, _load_feed_forward(config, index, variant.mlp_bias, layer, kernels))

    rotary = Rotary.from_config(config, head_size(config), kernels.device)
    return assemble(config, weights, kernels, load_layer, rotary, body=body, tied=tied)
