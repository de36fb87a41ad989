"""Qwen3-VL's encoder. It has learned positions too, and gives the decoder's first layers features from its middle."""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.ops import Backend
from manymodal.families.qwen2_vl.encoder import (
    EPS,
    Merger,
    filter_shape,
    in_merge_order,
    patch_positions,
    patch_rope,
    patches_of,
)
from manymodal.layers.norm import layer_norm
from manymodal.layers.vit import ACTIVATIONS, LayerNames, LayerShape, Stack, convolution, load_layer
from manymodal.weights.store import Weights

_NAMES = LayerNames(up="mlp.linear_fc1", down="mlp.linear_fc2")


def _listed_deepstack(vision: Any) -> list[int]:
    """Qwen3.5 has no such features, though its config may have the key."""
    return list(vision.deepstack_visual_indexes) if hasattr(type(vision), "deepstack_visual_indexes") else []


def deepstack_sources(vision: Any) -> list[int]:
    """The tower's layers whose outputs are added after the decoder's first, second and so on."""
    return [index for index in range(vision.depth) if index in _listed_deepstack(vision)]


class Qwen3VlEncoder:
    def __init__(self, vision: Any, weights: Weights, backend: Backend) -> None:
        self._vision, width = vision, vision.hidden_size
        self._embed = convolution(weights, "patch_embed.proj", backend, *filter_shape(vision, width))
        table = weights.tensor("pos_embed.weight", vision.num_position_embeddings, width)
        side = math.isqrt(len(table))
        self._learned = table[: side**2].to(backend.device, torch.float32).view(1, side, side, -1).permute(0, 3, 1, 2)

        merged = width * vision.spatial_merge_size**2

        def merger(name: str, norm_width: int) -> Merger:
            own, names = weights.under(name), ("linear_fc1", "linear_fc2")
            return Merger(backend, layer_norm(own, "norm", norm_width, EPS), own, names, merged, vision.out_hidden_size)

        activation, rope = ACTIVATIONS[vision.hidden_act], patch_rope(vision, width)
        shape = LayerShape(width, vision.intermediate_size, vision.num_heads, EPS, activation, rope)
        layers = [load_layer(shape, _NAMES, weights.under(f"blocks.{index}"), backend) for index in range(vision.depth)]
        ends = sorted({*(index + 1 for index in deepstack_sources(vision)), vision.depth})
        self._stacks = {
            end - 1: Stack(backend, layers[start:end], one_of=len(ends)) for start, end in pairwise([0, *ends])
        }
        listed = _listed_deepstack(vision)
        mergers = [merger(f"deepstack_merger_list.{place}", merged) for place in range(len(listed))]
        self._deepstack = {index: mergers[listed.index(index)] for index in deepstack_sources(vision)}
        self._merge = merger("merger", width)

    def __call__(self, frames: Tensor) -> Tensor:
        """Each token's embedding, and beside it its deepstack features."""
        vision = self._vision
        grid = [side // vision.patch_size for side in frames.shape[2:]]
        learned = F.interpolate(self._learned, grid, mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        hidden = self._embed(patches_of(frames, vision)) + in_merge_order(learned, vision.spatial_merge_size)
        positions, features = patch_positions(frames, vision), []
        for last_layer, stack in self._stacks.items():
            hidden = stack(hidden, positions)
            if merge := self._deepstack.get(last_layer):
                features.append(merge(hidden))
        return torch.cat([self._merge(hidden), *features], dim=1)
