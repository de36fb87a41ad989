"""SmolVLM's encoder: a SigLIP tower, whose patches are merged in squares and projected."""

from typing import Any

from torch import Tensor

from manymodal.backends.ops import Backend
from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.layers.norm import layer_norm
from manymodal.layers.siglip import load_stack
from manymodal.layers.vit import Projection, convolution, squares
from manymodal.weights.store import Weights


class SmolVlmEncoder:
    def __init__(self, config: Any, weights: Weights, backend: Backend) -> None:
        vision, tower = config.vision_config, weights.under("vision_model")
        width, eps, patch = vision.hidden_size, vision.layer_norm_eps, vision.patch_size
        self._patch, self._side, self._merge = patch, vision.image_size // patch, config.scale_factor
        self._embed = convolution(
            tower, "embeddings.patch_embedding", backend, width, vision.num_channels, patch, patch
        )
        table = tower.tensor("embeddings.position_embedding.weight", self._side**2, width)
        self._positions = table.to(backend.device)

        layers = (tower.under(f"encoder.layers.{index}") for index in range(vision.num_hidden_layers))
        self._stack = load_stack(vision, layers, backend)
        self._final_norm = place_norm(layer_norm(tower, "post_layernorm", width, eps), backend.device)
        merged = (config.text_config.hidden_size, width * self._merge**2)
        projection = weights.matrix("connector.modality_projection.proj", *merged)
        self._project = Projection(backend, backend.matrix(projection))

    def __call__(self, pixels: Tensor) -> Tensor:
        hidden = self._stack(self._embed(squares(pixels, self._patch)) + self._positions)
        blocks, merge = self._side // self._merge, self._merge
        grid = apply_norm(hidden, self._final_norm).view(blocks, merge, blocks, merge, -1)
        return self._project(grid.transpose(1, 2).reshape(blocks**2, -1))
