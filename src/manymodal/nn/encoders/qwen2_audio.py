"""Qwen2-Audio's encoder: Whisper's, run on only as much of the 30 s window as the clip fills."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from manymodal.kernels.interface import Kernels
from manymodal.nn.encoders.stack import ACTIVATIONS, LayerNames, LayerShape, Projection, Stack, convolution, load_layer
from manymodal.nn.weights import Weights

_EPS = 1e-5
_NAMES = LayerNames(
    attention_norm="self_attn_layer_norm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    unbiased="self_attn.k_proj",
    out="self_attn.out_proj",
    feed_forward_norm="final_layer_norm",
    up="fc1",
    down="fc2",
)


def token_count(frames: int) -> int:
    return (frames + 1) // 2 // 2


def _windows(x: Tensor, stride: int) -> Tensor:
    """[time, channels] as the flattened windows of a padded convolution of width 3."""
    return F.pad(x, (0, 0, 1, 1)).unfold(0, 3, stride).flatten(1)


class Qwen2AudioEncoder:
    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        audio, tower = config.audio_config, weights.under("audio_tower")
        width, activation = audio.d_model, ACTIVATIONS[audio.activation_function]
        self._first = convolution(tower, "conv1", kernels, width, audio.num_mel_bins, 3, activation="gelu")
        self._second = convolution(tower, "conv2", kernels, width, width, 3, activation="gelu")
        table = tower.tensor("embed_positions.weight", audio.max_source_positions, width)
        self._positions = table.to(kernels.device, copy=True)
        shape = LayerShape(width, audio.encoder_ffn_dim, audio.encoder_attention_heads, _EPS, activation)
        layers = (tower.under(f"layers.{index}") for index in range(audio.encoder_layers))
        self._stack = Stack(kernels, [load_layer(shape, _NAMES, layer, kernels) for layer in layers])
        out = weights.linear({"multi_modal_projector.linear": config.text_config.hidden_size}, width, bias=True)
        self._project = Projection(kernels, (tower.layer_norm("layer_norm", width, _EPS), kernels.matrix(*out)))

    def __call__(self, features: Tensor, frames: int) -> Tensor:
        """`features` is [mel bins, a whole window], of which the clip fills the first `frames`."""
        kept = (frames + 1) // 2
        heard = features[:, : frames + 2].T  # the convolutions reach two frames into the silence
        hidden = self._second(_windows(self._first(_windows(heard, 1)), 2))[:kept]
        hidden = self._stack(hidden + self._positions[:kept])
        return self._project(hidden[: 2 * token_count(frames)].unflatten(0, (-1, 2)).mean(1))
