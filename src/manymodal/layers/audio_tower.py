"""Whisper's audio tower, which Qwen2-Audio has too."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.ops import Backend
from manymodal.layers.norm import layer_norm
from manymodal.layers.vit import ACTIVATIONS, LayerNames, LayerShape, Stack, convolution, load_layer
from manymodal.weights.store import Weights

EPS = 1e-5
LAYER_NAMES = LayerNames(
    attention_norm="self_attn_layer_norm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    unbiased="self_attn.k_proj",
    out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    up="fc1",
    down="fc2",
)


def _windows(x: Tensor, stride: int) -> Tensor:
    """[time, channels] as the flattened windows of a padded convolution of width 3."""
    return F.pad(x, (0, 0, 1, 1)).unfold(0, 3, stride).flatten(1)


class WhisperTower:
    def __init__(self, config: Any, weights: Weights, backend: Backend) -> None:
        width, activation = config.d_model, ACTIVATIONS[config.activation_function]
        self._first = convolution(weights, "conv1", backend, width, config.num_mel_bins, 3, activation="gelu")
        self._second = convolution(weights, "conv2", backend, width, width, 3, activation="gelu")
        table = weights.tensor("embed_positions.weight", config.max_source_positions, width)
        self._positions = table.to(backend.device)
        shape = LayerShape(width, config.encoder_ffn_dim, config.encoder_attention_heads, EPS, activation)
        layers = (weights.under(f"layers.{index}") for index in range(config.encoder_layers))
        self._stack = Stack(backend, [load_layer(shape, LAYER_NAMES, layer, backend) for layer in layers])
        self.final_norm = layer_norm(weights, "layer_norm", width, EPS)

    def __call__(self, features: Tensor, positions: int | None = None) -> Tensor:
        """From [frames, mel bins] to a row for every two frames, or the first `positions` rows. Not yet normed."""
        hidden = self._second(_windows(self._first(_windows(features, 1)), 2))[:positions]
        return self._stack(hidden + self._positions[:positions])
