"""Qwen2-VL's encoder, for one picture or one pair of frames at its own resolution. Later ones share its parts."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.ops import Backend, Norm
from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.backends.rope import Rope
from manymodal.layers.norm import layer_norm
from manymodal.layers.rotary import plain_frequencies
from manymodal.layers.vit import ACTIVATIONS, LayerNames, LayerShape, Projection, Stack, load_layer, squares
from manymodal.weights.store import Weights

EPS = 1e-6
_ROPE_BASE = 10000.0


def in_merge_order(grid: Tensor, merge: int) -> Tensor:
    """[rows, columns, width] as rows in which the patches of each token are neighbours."""
    return grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)


def patches_of(frames: Tensor, vision: Any) -> Tensor:
    """From [frames, 3, height, width], where a lone frame stands for all of a patch's."""
    stacked = frames.expand(vision.temporal_patch_size, -1, -1, -1).transpose(0, 1).flatten(0, 1)
    grid = squares(stacked, vision.patch_size).unflatten(0, (frames.shape[2] // vision.patch_size, -1))
    return in_merge_order(grid, vision.spatial_merge_size)


def patch_positions(frames: Tensor, vision: Any) -> Tensor:
    rows, columns = (torch.arange(side // vision.patch_size) for side in frames.shape[2:])
    places = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=-1)
    return F.pad(in_merge_order(places, vision.spatial_merge_size), (1, 0))  # all at time 0


def patch_rope(vision: Any, width: int) -> Rope:
    """Half of the frequencies follow the row, and half the column."""
    base = (getattr(vision, "rope_parameters", None) or {}).get("rope_theta", _ROPE_BASE)
    frequencies = plain_frequencies(base, width // vision.num_heads // 2)
    return Rope(frequencies.repeat(2), axes=torch.tensor([1, 2]).repeat_interleave(len(frequencies)))


def filter_shape(vision: Any, width: int) -> tuple[int, ...]:
    return width, 3, vision.temporal_patch_size, vision.patch_size, vision.patch_size


class Merger:
    """Makes a token of each square of patches. Its norm is as wide as a patch, or as the square."""

    def __init__(
        self, backend: Backend, norm: Norm, weights: Weights, names: Sequence[str], merged: int, outputs: int
    ) -> None:
        self._norm, self._norm_width, self._merged = place_norm(norm, backend.device), len(norm.weight), merged
        self._project = Projection(
            backend,
            backend.matrix(*weights.linear({names[0]: merged}, merged, bias=True), "gelu"),
            backend.matrix(*weights.linear({names[1]: outputs}, merged, bias=True)),
        )

    def __call__(self, patches: Tensor) -> Tensor:
        return self._project(apply_norm(patches.reshape(-1, self._norm_width), self._norm).reshape(-1, self._merged))


class Qwen2VlEncoder:
    def __init__(self, vision: Any, weights: Weights, backend: Backend) -> None:
        self._vision, width = vision, vision.embed_dim
        filters = weights.matrix("patch_embed.proj", *filter_shape(vision, width))
        self._embed = Projection(backend, backend.matrix(filters))
        inner, activation = int(width * vision.mlp_ratio), ACTIVATIONS[vision.hidden_act]
        shape = LayerShape(width, inner, vision.num_heads, EPS, activation, patch_rope(vision, width))
        layers = (weights.under(f"blocks.{index}") for index in range(vision.depth))
        is_fused = "blocks.0.attn.q.weight" not in weights  # GGUF keeps the three apart
        names = LayerNames() if is_fused else LayerNames(qkv=("attn.q", "attn.k", "attn.v"))
        self._stack = Stack(backend, [load_layer(shape, names, layer, backend) for layer in layers])
        norm, merged = layer_norm(weights, "merger.ln_q", width, EPS), width * vision.spatial_merge_size**2
        self._merge = Merger(backend, norm, weights.under("merger.mlp"), ("0", "2"), merged, vision.hidden_size)

    def __call__(self, frames: Tensor) -> Tensor:
        patches = self._embed(patches_of(frames, self._vision))
        return self._merge(self._stack(patches, patch_positions(frames, self._vision)))
