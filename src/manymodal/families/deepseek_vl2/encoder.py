"""DeepSeek-VL2's encoder: a SigLIP tower for each view, and the views laid out as one sequence."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.ops import Backend
from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.layers.norm import layer_norm
from manymodal.layers.vit import LayerNames, LayerShape, Projection, Stack, convolution, load_layer, squares
from manymodal.weights.store import Weights

_EPS = 1e-6


class DeepseekVl2Encoder:
    def __init__(self, vision: Any, projector: Any, weights: Weights, backend: Backend) -> None:
        tower, width, patch = weights.under("vision"), vision.width, vision.patch_size
        self._patch, self._side, self._merge = patch, vision.image_size // patch, projector.downsample_ratio
        self._embed = convolution(tower, "patch_embed.proj", backend, width, 3, patch, patch)
        self._positions = tower.tensor("pos_embed", 1, self._side**2, width)[0].to(backend.device)
        shape = LayerShape(width, int(width * vision.mlp_ratio), vision.heads, _EPS, "gelu_tanh")
        layers = (tower.under(f"blocks.{index}") for index in range(vision.layers))
        self._stack = Stack(backend, [load_layer(shape, LayerNames(), layer, backend) for layer in layers])
        self._final_norm = place_norm(layer_norm(tower, "norm", width, _EPS), backend.device)

        out, inner = projector.n_embed, projector.n_embed * projector.mlp_ratio
        first = weights.linear({"projector.layers.0": inner}, projector.input_dim * self._merge**2, bias=True)
        second = weights.linear({"projector.layers.2": out}, inner, bias=True)
        self._project = Projection(backend, backend.matrix(*first, "gelu"), backend.matrix(*second))
        self._newline, self._separator = (
            weights.tensor(name, out).to(backend.device, torch.float32) for name in ("image_newline", "view_seperator")
        )

    def _view(self, pixels: Tensor) -> Tensor:
        """[rows, columns, width]."""
        hidden = self._stack(self._embed(squares(pixels, self._patch)) + self._positions)
        grid = apply_norm(hidden, self._final_norm).T.unflatten(1, (self._side, self._side))
        grid = F.pad(grid, (0, -self._side % self._merge) * 2)
        return self._project(squares(grid, self._merge)).unflatten(0, (grid.shape[1] // self._merge, -1))

    def _lines(self, grid: Tensor) -> Tensor:
        return torch.cat([grid, self._newline.expand(len(grid), 1, -1)], dim=1).flatten(0, 1)

    def __call__(self, overview: Tensor, canvas: Tensor) -> Tensor:
        """`canvas` is a whole number of tiles, each the size of `overview`."""
        size = overview.shape[-1]
        strips = [torch.cat([self._view(tile) for tile in row.split(size, 2)], 1) for row in canvas.split(size, 1)]
        return torch.cat([self._lines(self._view(overview)), self._separator[None], self._lines(torch.cat(strips))])
