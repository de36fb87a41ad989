"""CogAgent's encoder: an EVA2-CLIP tower, whose layers norm each branch's output rather than its input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.ops import Backend
from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.layers.attention import SelfAttention
from manymodal.layers.mlp import Mlp
from manymodal.layers.norm import layer_norm
from manymodal.layers.residual import Layer
from manymodal.layers.vit import ACTIVATIONS, LayerShape, Projection, Stack, convolution, squares
from manymodal.weights.store import Weights

MERGE = 2
_PROJECTOR_EPS = 1e-5


def _load_layer(shape: LayerShape, weights: Weights, backend: Backend) -> Layer:
    width = shape.width
    return Layer(
        SelfAttention(
            None,
            backend.matrix(*weights.linear({"attention.query_key_value": 3 * width}, width, bias=True)),
            shape.attention,
            backend.matrix(*weights.linear({"attention.dense": width}, width, bias=True)),
            layer_norm(weights, "input_layernorm", width, shape.eps),
        ),
        Mlp(
            None,
            backend.matrix(*weights.linear({"mlp.fc1": shape.inner}, width, bias=True), shape.activation),
            backend.matrix(*weights.linear({"mlp.fc2": width}, shape.inner, bias=True)),
            layer_norm(weights, "post_attention_layernorm", width, shape.eps),
        ),
    )


class CogAgentEncoder:
    def __init__(self, config: Any, weights: Weights, backend: Backend) -> None:
        def table(name: str, *shape: int) -> Tensor:
            return weights.tensor(name, *shape).flatten(0, -2).to(backend.device, torch.float32)

        vision, out, inner = config.vision_config, config.hidden_size, config.ffn_hidden_size
        width, patch = vision.hidden_size, vision.patch_size
        self._patch, self._side, self._divisor = patch, vision.image_size // patch, vision.scaling_factor
        self._embed = convolution(weights, "patch_embedding.proj", backend, width, 3, patch, patch)
        self._class = table("patch_embedding.cls_embedding", 1, width)
        self._positions = table("patch_embedding.position_embedding.weight", self._side**2 + 1, width)
        activation = ACTIVATIONS[vision.hidden_act]
        shape = LayerShape(width, vision.intermediate_size, vision.num_heads, vision.layer_norm_eps, activation)
        layers = (weights.under(f"transformer.layers.{index}") for index in range(vision.num_hidden_layers))
        self._stack = Stack(backend, [_load_layer(shape, layer, backend) for layer in layers])

        self._merge = convolution(weights, "conv", backend, out, width, MERGE, MERGE)
        projector = weights.under("linear_proj")
        self._project = Projection(backend, backend.matrix(projector.matrix("linear_proj", out, out)))
        self._norm = place_norm(layer_norm(projector, "norm1", out, _PROJECTOR_EPS), backend.device)
        self._mlp = Projection(
            backend,
            backend.matrix(*projector.linear({"gate_proj": inner, "dense_h_to_4h": inner}, out, bias=False), "swiglu"),
            backend.matrix(projector.matrix("dense_4h_to_h", out, inner)),
        )
        self._begin, self._end = table("boi", 1, 1, out), table("eoi", 1, 1, out)

    def __call__(self, pixels: Tensor) -> Tensor:
        hidden = self._stack(torch.cat([self._class, self._embed(squares(pixels, self._patch))]) + self._positions)
        merged = self._merge(squares(hidden[1:].T.unflatten(1, (self._side, self._side)), MERGE))
        projected = self._mlp(F.gelu(apply_norm(self._project(merged), self._norm)))
        return torch.cat([self._begin, projected, self._end]) / self._divisor
