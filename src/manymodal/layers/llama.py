"""The decoder in Llama's layout, which Mistral and the Qwens from Qwen2 on share. A relative overrides a method."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from manymodal.backends.cache import CacheSpec, Window
from manymodal.backends.ops import Activation, Attention, Backend, Heads, Matrix, Norm, Routing
from manymodal.backends.rope import Rope
from manymodal.layers.attention import SelfAttention
from manymodal.layers.decoder import Decoder
from manymodal.layers.mlp import Mlp
from manymodal.layers.model import Architecture
from manymodal.layers.moe import load_experts
from manymodal.layers.norm import rms_norm
from manymodal.layers.residual import Layer, MlpPart
from manymodal.layers.rotary import missing_rope_feature, rope_from_config
from manymodal.weights.store import Weights

_GATED_ACTIVATIONS: dict[str, Activation] = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu"}
_ONE_WINDOW_FOR_ALL_LAYERS = ("mistral", "qwen3_moe")
_WITH_EXPERTS = ("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe_text", "qwen3_5_moe_text")


class Variant(NamedTuple):
    """Which of the optional tensors there are."""

    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False


class Llama(Architecture):
    model_types: Sequence[str] = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
    activation_key = "hidden_act"
    deepstack_layers = 0

    def __init__(
        self,
        config: Any,
        context_length: int,
        *,
        bodies: Sequence[str] = ("model",),
        head: str = "lm_head",
        tied: bool | None = None,
    ) -> None:
        """`bodies` are the prefixes that all the other tensors may have."""
        self.config, self.context_length = config, context_length
        self.width: int = config.hidden_size
        self._bodies, self._head = bodies, head
        self._tied = config.tie_word_embeddings if tied is None else tied

    def missing_feature(self) -> str | None:
        config = self.config
        if config.model_type not in self.model_types:
            return f"the {config.model_type} decoder"
        activation = getattr(config, self.activation_key)
        if activation not in _GATED_ACTIVATIONS or (self._expert_count and self._activation != "swiglu"):
            return f"the {activation} activation"
        if getattr(config, "is_causal", True) is False:
            return "bidirectional attention"
        if config.model_type == "llama" and any(map(self.window, range(config.num_hidden_layers))):
            return "a sliding_window in a Llama"  # transformers applies it to its cache, but not to its mask
        return self.missing_rope_feature()

    def missing_rope_feature(self) -> str | None:
        return missing_rope_feature(self.config)

    def cache_specs(self) -> Sequence[CacheSpec]:
        return [self.attention_spec(index).cache_spec for index in range(self.config.num_hidden_layers)]

    def variant(self) -> Variant:
        config = self.config
        match config.model_type:
            case "mistral":
                return Variant()
            case "qwen2" | "qwen2_moe":
                return Variant(qkv_bias=getattr(config, "qkv_bias", True))
            case "qwen3" | "qwen3_moe":
                return Variant(config.attention_bias, config.attention_bias, head_norms=True)
        return Variant(config.attention_bias, config.attention_bias, config.mlp_bias)

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.width // self.config.num_attention_heads

    def embedding_scale(self) -> float:
        return 1.0

    def rope(self, index: int) -> Rope | None:
        return self.shared_rope

    def window(self, index: int) -> Window | None:
        config = self.config
        types = None if config.model_type in _ONE_WINDOW_FOR_ALL_LAYERS else getattr(config, "layer_types", None)
        if not getattr(config, "sliding_window", None) or (types and types[index] != "sliding_attention"):
            return None
        return Window(config.sliding_window).within(self.context_length)

    def attention_spec(self, index: int) -> Attention:
        """Less its norms, which are weights."""
        heads = Heads(self.config.num_attention_heads, self.config.num_key_value_heads, self.head_size)
        return Attention(heads, heads.size**-0.5, rope=self.rope(index), window=self.window(index))

    def norm(self, weights: Weights, name: str, width: int | None = None) -> Norm:
        return rms_norm(weights, name, width or self.width, self.config.rms_norm_eps)

    def attention(self, index: int, layer: Weights, backend: Backend) -> SelfAttention:
        spec, variant, weights = self.attention_spec(index), self.variant(), layer.under("self_attn")
        size = spec.heads.size
        if variant.head_norms:
            query_norm, key_norm = (self.norm(weights, name, size) for name in ("q_norm", "k_norm"))
            spec = replace(spec, query_norm=query_norm, key_norm=key_norm)
        queries, keys = spec.heads.query * size, spec.heads.kv * size
        qkv = weights.linear({"q_proj": queries, "k_proj": keys, "v_proj": keys}, self.width, bias=variant.qkv_bias)
        out = weights.linear({"o_proj": self.width}, queries, bias=variant.out_bias)
        return SelfAttention(self.norm(layer, "input_layernorm"), backend.matrix(*qkv), spec, backend.matrix(*out))

    def dense_mlp(self, norm: Norm, mlp: Weights, backend: Backend) -> Mlp:
        inner, bias = self.config.intermediate_size, self.variant().mlp_bias
        up = mlp.linear({"gate_proj": inner, "up_proj": inner}, self.width, bias=bias)
        down = mlp.linear({"down_proj": self.width}, inner, bias=bias)
        return Mlp(norm, backend.matrix(*up, self._activation), backend.matrix(*down))

    def is_sparse(self, index: int) -> bool:
        dense = getattr(self.config, "mlp_only_layers", None) or ()
        step = getattr(self.config, "decoder_sparse_step", 1)
        return bool(self._expert_count) and index not in dense and (index + 1) % step == 0

    def mlp(self, index: int, layer: Weights, backend: Backend) -> MlpPart:
        config, norm, mlp = self.config, self.norm(layer, "post_attention_layernorm"), layer.under("mlp")
        if not self.is_sparse(index):
            return self.dense_mlp(norm, mlp, backend)
        shared = getattr(config, "shared_expert_intermediate_size", 0)
        normalise = getattr(config, "norm_topk_prob", True)  # the later Qwens' configs leave it out
        routing = Routing(self._expert_count, config.num_experts_per_tok, normalise=normalise, gated_shared=shared > 0)
        return load_experts(mlp, backend, norm, routing, config.moe_intermediate_size, ("shared_expert", shared))

    def layer(self, index: int, weights: Weights, backend: Backend) -> Layer:
        return Layer(self.attention(index, weights, backend), self.mlp(index, weights, backend))

    def load(self, weights: Weights, backend: Backend) -> Decoder:
        found = (b for b in self._bodies if f"{b}.norm.weight" in weights or f"{b}.embed_tokens.weight" in weights)
        body = weights.under(next(found, self._bodies[0]))
        embedding, head = self._embedding_and_head(weights, body, backend)
        layers = range(self.config.num_hidden_layers)
        return Decoder(
            backend,
            embedding=embedding,
            embedding_scale=self.embedding_scale(),
            layers=[self.layer(index, body.under(f"layers.{index}"), backend) for index in layers],
            final_norm=self.norm(body, "norm"),
            head=head,
            deepstack_layers=self.deepstack_layers,
        )

    def _embedding_and_head(self, weights: Weights, body: Weights, backend: Backend) -> tuple[Matrix, Matrix]:
        shape = (self.config.vocab_size, self.width)
        table = body.matrix("embed_tokens", *shape)
        head = None if self._tied and f"{self._head}.weight" not in weights else weights.matrix(self._head, *shape)
        # Like transformers, believe a stored head that differs over a config that says it is tied.
        if head is None or (self._tied and head.dequantize().equal(table.dequantize())):
            return (both := backend.matrix(table, role="head")), both
        return backend.matrix(table, role="table"), backend.matrix(head, role="head")

    @cached_property
    def shared_rope(self) -> Rope:
        return rope_from_config(self.config, self.head_size)

    @property
    def _activation(self) -> Activation:
        return _GATED_ACTIVATIONS[getattr(self.config, self.activation_key)]

    @property
    def _expert_count(self) -> int:
        return self.config.num_experts if self.config.model_type in _WITH_EXPERTS else 0
