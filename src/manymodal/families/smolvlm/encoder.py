"""SmolVLM's encoder: a SigLIP tower, whose patches are merged in squares and projected."""

from typing import Any

from torch import Tensor

from manymodal.backends.ops import Kernels
from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.layers.vit import (
    ACTIVATIONS,
    LayerNames,
    LayerShape,
    Projection,
    Stack,
    convolution,
    load_layer,
    squares,
)
from manymodal.weights.store import Weights

_NAMES = LayerNames(
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    feed_forward_norm="layer_norm2",
)


class SmolVlmEncoder:
    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        vision, tower = config.vision_config, weights.under("vision_model")
        width, eps, patch = vision.hidden_size, vision.layer_norm_eps, vision.patch_size
        self._patch, self._side, self._merge = patch, vision.image_size // patch, config.scale_factor
        self._embed = convolution(
            tower, "embeddings.patch_embedding", kernels, width, vision.num_channels, patch, patch
        )
        table = tower.tensor("embeddings.position_embedding.weight", self._side**2, width)
        self._positions = table.to(kernels.device, copy=True)

        activation = ACTIVATIONS[vision.hidden_act]
        shape = LayerShape(width, vision.intermediate_size, vision.num_attention_heads, eps, activation)
        layers = (tower.under(f"encoder.layers.{index}") for index in range(vision.num_hidden_layers))
        self._stack = Stack(kernels, [load_layer(shape, _NAMES, layer, kernels) for layer in layers])
        self._final_norm = place_norm(tower.layer_norm("post_layernorm", width, eps), kernels.device)
        merged = (config.text_config.hidden_size, width * self._merge**2)
        projection = weights.tensor("connector.modality_projection.proj.weight", *merged)
        self._project = Projection(kernels, kernels.matrix(projection))

    def __call__(self, pixels: Tensor) -> Tensor:
        hidden = self._stack(self._embed(squares(pixels, self._patch)) + self._positions)
        blocks, merge = self._side // self._merge, self._merge
        grid = apply_norm(hidden, self._final_norm).view(blocks, merge, blocks, merge, -1)
        return self._project(grid.transpose(1, 2).reshape(blocks**2, -1))
