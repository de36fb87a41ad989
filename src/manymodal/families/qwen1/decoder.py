"""The first Qwen's decoder: Llama's maths under GPT-2's names."""

from typing import Any

from manymodal.backends.ops import Attention, Heads, Kernels
from manymodal.layers.attention import DenseFeedForward, GroupedQueryAttention, Layer
from manymodal.layers.decoder import Decoder
from manymodal.layers.rotary import Rotary, plain_frequencies
from manymodal.weights.store import Weights


def _load_layer(config: Any, weights: Weights, kernels: Kernels) -> Layer:
    width, inner, eps = config.hidden_size, config.intermediate_size // 2, config.layer_norm_epsilon
    heads = Heads(config.num_attention_heads, config.num_attention_heads, config.kv_channels)
    bias = not config.no_bias
    return Layer(
        GroupedQueryAttention(
            weights.rms_norm("ln_1", width, eps),
            kernels.matrix(*weights.linear({"attn.c_attn": heads.qkv_width}, width, bias=True)),
            Attention(heads, scale=heads.size**-0.5),
            kernels.matrix(*weights.linear({"attn.c_proj": width}, heads.query * heads.size, bias=bias)),
        ),
        DenseFeedForward(
            weights.rms_norm("ln_2", width, eps),
            kernels.matrix(*weights.linear({"mlp.w2": inner, "mlp.w1": inner}, width, bias=bias), "swiglu"),
            kernels.matrix(*weights.linear({"mlp.c_proj": width}, inner, bias=bias)),
        ),
    )


def load_decoder(config: Any, weights: Weights, kernels: Kernels) -> Decoder:
    stack, shape = weights.under("transformer"), (config.vocab_size, config.hidden_size)
    frequencies = plain_frequencies(config.rotary_emb_base, int(config.kv_channels * config.rotary_pct))
    return Decoder(
        kernels,
        embedding=kernels.unquantized().matrix(stack.tensor("wte.weight", *shape)),
        rotary=Rotary(frequencies.to(kernels.device), logn_length=config.seq_length if config.use_logn_attn else None),
        layers=[
            _load_layer(config, stack.under(f"h.{index}"), kernels.for_layer(index))
            for index in range(config.num_hidden_layers)
        ],
        final_norm=stack.rms_norm("ln_f", config.hidden_size, config.layer_norm_epsilon),
        head=kernels.for_head().matrix(weights.tensor("lm_head.weight", *shape)),
    )
