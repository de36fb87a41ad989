"""DeepSeek-V2's decoder: latent attention and a mixture of experts."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from transformers import LlamaConfig

from manymodal.backends.ops import Attention, Heads, Kernels, Routing
from manymodal.core.checkpoint import ConfigValues
from manymodal.layers import llama
from manymodal.layers.attention import FeedForwardPart, LatentAttention, Layer
from manymodal.layers.decoder import Decoder
from manymodal.layers.moe import load_dense, load_experts
from manymodal.layers.rotary import FIXED_ROPE_TYPES, Rotary, pairs_into_halves
from manymodal.weights.store import Weights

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
_INNER_NORM_EPS = 1e-6


def read_config(stated: Mapping[str, Any]) -> Any:
    config = ConfigValues(**{**_MAKERS_DEFAULTS, **stated})
    rope = stated.get("rope_parameters") or stated.get("rope_scaling") or {}
    config.rope_parameters = {"rope_theta": config.rope_theta, "rope_type": rope.get("type", "default"), **rope}
    return config


def missing_feature(config: Any) -> str | None:
    known = {
        "hidden_act": ("silu",),
        "attention_bias": (False,),
        "scoring_func": ("softmax", "sigmoid"),
        "topk_method": ("greedy", "group_limited_greedy", "noaux_tc"),
    }
    for key, values in known.items():
        if getattr(config, key) not in values:
            return f"{key} = {getattr(config, key)}"
    rope_type = config.rope_parameters["rope_type"]
    return None if rope_type in FIXED_ROPE_TYPES else f"{rope_type} rotary scaling"


def _score_scale(config: Any) -> float:
    rope = config.rope_parameters
    growth = 1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(max(1, rope.get("factor", 1)))
    return growth**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)


def _load_latent_attention(config: Any, layer: Weights, kernels: Kernels) -> LatentAttention:
    weights, width, heads = layer.under("self_attn"), config.hidden_size, config.num_attention_heads
    rank, still, turned = config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim

    compress_query = None
    if query_rank := config.q_lora_rank:
        compress = kernels.matrix(weights.tensor("q_a_proj.weight", query_rank, width))
        compress_query = (compress, weights.rms_norm("q_a_layernorm", query_rank, _INNER_NORM_EPS))
    name = "q_b_proj.weight" if query_rank else "q_proj.weight"
    query = weights.tensor(name, heads * (still + turned), query_rank or width).unflatten(0, (heads, -1))
    # The kernels turn a head's first channels, so the rotary part goes in front.
    query = torch.cat([pairs_into_halves(query[:, still:], 1), query[:, :still]], dim=1).flatten(0, 1)
    latent = weights.tensor("kv_a_proj_with_mqa.weight", rank + turned, width)
    latent = torch.cat([pairs_into_halves(latent[rank:], 0), latent[:rank]])

    expand = weights.tensor("kv_b_proj.weight", heads * (still + config.v_head_dim), rank).unflatten(0, (heads, -1))
    query_into_latent = F.pad(expand[:, :still].mT, (turned, 0, turned, 0))
    query_into_latent[:, :turned, :turned] = torch.eye(turned, device=expand.device)
    latent_norm = weights.rms_norm("kv_a_layernorm", rank, _INNER_NORM_EPS)
    return LatentAttention(
        layer.rms_norm("input_layernorm", width, config.rms_norm_eps),
        compress_query,
        kernels.matrix(query),
        kernels.matrix(query_into_latent),
        kernels.matrix(latent),
        Attention(Heads(heads, 1, turned + rank, latent=True), _score_scale(config), key_norm=latent_norm),
        kernels.matrix(F.pad(expand[:, still:], (turned, 0))),
        kernels.matrix(weights.tensor("o_proj.weight", width, heads * config.v_head_dim)),
    )


def _load_feed_forward(config: Any, index: int, layer: Weights, kernels: Kernels, vl: bool) -> FeedForwardPart:
    experts = config.n_routed_experts
    if not experts or index < config.first_k_dense_replace or index % config.moe_layer_freq:
        return load_dense(config, layer, kernels)
    grouped, biased = config.topk_method != "greedy", config.topk_method == "noaux_tc"
    normalise = config.norm_topk_prob and config.num_experts_per_tok > 1
    routing = Routing(
        experts,
        config.num_experts_per_tok,
        groups=config.n_group if grouped else 1,
        chosen_groups=config.topk_group if grouped else 1,
        sigmoid=config.scoring_func == "sigmoid",
        normalise=normalise,
        scale=config.routed_scaling_factor if vl or not normalise else 1.0,  # V2 does one or the other, VL2 both
        bias=layer.tensor("mlp.gate.e_score_correction_bias", experts).clone() if biased else None,
    )
    shared = ("shared_experts", (config.n_shared_experts or 0) * config.moe_intermediate_size)
    return load_experts(config, routing, shared, layer, kernels)


def load_decoder(config: Any, weights: Weights, kernels: Kernels, *, vl: bool = False) -> Decoder:
    def load_layer(index: int, layer: Weights, kernels: Kernels) -> Layer:
        feed_forward = _load_feed_forward(config, index, layer, kernels, vl)
        if config.use_mla:
            return Layer(_load_latent_attention(config, layer, kernels), feed_forward)
        return Layer(llama.load_attention(config, llama.LlamaVariant(), layer, kernels), feed_forward)

    channels = config.qk_rope_head_dim if config.use_mla else llama.head_size(config)
    rope = LlamaConfig(
        head_dim=channels,
        rope_parameters=config.rope_parameters,
        max_position_embeddings=config.max_position_embeddings,
    )
    rotary = Rotary.from_config(rope, channels, kernels.device)
    return llama.assemble(config, weights, kernels, load_layer, rotary, body="model", tied=config.tie_word_embeddings)
