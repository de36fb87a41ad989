"""SigLIP's vision tower, on the same kernels as the decoder."""

from typing import Any

from torch import Tensor

from manymodal.kernels.interface import BLOCK_TOKENS, Attention, Heads, Kernels, Segment
from manymodal.kernels.plain import apply_norm, place_norm
from manymodal.nn.blocks import HIDDEN, DenseFeedForward, GroupedQueryAttention, Layer
from manymodal.nn.weights import Weights

ACTIVATIONS = ("gelu_pytorch_tanh", "gelu_new")


def _load_layer(config: Any, heads: Heads, weights: Weights, kernels: Kernels) -> Layer:
    width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
    attention, mlp = weights.under("self_attn"), weights.under("mlp")
    return Layer(
        GroupedQueryAttention(
            weights.layer_norm("layer_norm1", width, eps),
            kernels.matrix(*attention.linear(dict.fromkeys(("q_proj", "k_proj", "v_proj"), width), width, bias=True)),
            Attention(heads, scale=heads.size**-0.5, causal=False),
            kernels.matrix(*attention.linear({"out_proj": width}, width, bias=True)),
        ),
        DenseFeedForward(
            weights.layer_norm("layer_norm2", width, eps),
            kernels.matrix(*mlp.linear({"fc1": inner}, width, bias=True), "gelu_tanh"),
            kernels.matrix(*mlp.linear({"fc2": width}, inner, bias=True)),
        ),
    )


class SiglipTower:
    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        width, channels, patch = config.hidden_size, config.num_channels, config.patch_size
        self._patch = patch
        self.side: int = config.image_size // patch
        count = self.side**2
        self._whole_image = [Segment(0, count, list(range(-(-count // BLOCK_TOKENS))))]

        embeddings = weights.under("embeddings")
        self._positions = embeddings.tensor("position_embedding.weight", count, width).to(kernels.device, copy=True)
        filters = embeddings.tensor("patch_embedding.weight", width, channels, patch, patch).flatten(1)
        patch_embedding = kernels.matrix(filters, embeddings.tensor("patch_embedding.bias", width))
        self._program = kernels.program(count)
        self._program.linear("patches", HIDDEN, patch_embedding, accumulate=True)

        heads = Heads(config.num_attention_heads, config.num_attention_heads, width // config.num_attention_heads)
        cache = kernels.kv_cache(heads, len(self._whole_image[0].blocks))  # no layer reads another's keys
        for index in range(config.num_hidden_layers):
            _load_layer(config, heads, weights.under(f"encoder.layers.{index}"), kernels).add_to(self._program, cache)
        final_norm = weights.layer_norm("post_layernorm", width, config.layer_norm_eps)
        self._final_norm = place_norm(final_norm, kernels.device)

    def __call__(self, pixels: Tensor) -> Tensor:
        """From [channels, size, size] to [side, side, width]."""
        grid = pixels.unfold(1, self._patch, self._patch).unfold(2, self._patch, self._patch)
        patches = grid.permute(1, 2, 0, 3, 4).reshape(self.side**2, -1)
        hidden = self._program.run({HIDDEN: self._positions, "patches": patches}, self._whole_image)
        return apply_norm(hidden, self._final_norm).unflatten(0, (self.side, self.side))
