"""Qwen2.5-VL's encoder: RMSNorm and SwiGLU, and attention within windows in all but a few layers."""

from itertools import groupby
from typing import Any

from torch import Tensor

from manymodal.backends.ops import Backend
from manymodal.families.qwen2_vl.encoder import EPS, Merger, filter_shape, patch_positions, patch_rope, patches_of
from manymodal.layers.attention import SelfAttention
from manymodal.layers.mlp import Mlp
from manymodal.layers.norm import rms_norm
from manymodal.layers.residual import Layer
from manymodal.layers.vit import LayerShape, Projection, Stack
from manymodal.weights.store import Weights


def _load_layer(shape: LayerShape, weights: Weights, backend: Backend) -> Layer:
    width, inner = shape.width, shape.inner
    up = weights.linear({"mlp.gate_proj": inner, "mlp.up_proj": inner}, width, bias=True)
    return Layer(
        SelfAttention(
            rms_norm(weights, "norm1", width, shape.eps),
            backend.matrix(*weights.linear({"attn.qkv": 3 * width}, width, bias=True)),
            shape.attention,
            backend.matrix(*weights.linear({"attn.proj": width}, width, bias=True)),
        ),
        Mlp(
            rms_norm(weights, "norm2", width, shape.eps),
            backend.matrix(*up, shape.activation),
            backend.matrix(*weights.linear({"mlp.down_proj": width}, inner, bias=True)),
        ),
    )


class Qwen25VlEncoder:
    def __init__(self, vision: Any, weights: Weights, backend: Backend) -> None:
        self._vision, width = vision, vision.hidden_size
        filters = weights.matrix("patch_embed.proj", *filter_shape(vision, width))
        self._embed = Projection(backend, backend.matrix(filters))
        shape = LayerShape(width, vision.intermediate_size, vision.num_heads, EPS, "swiglu", patch_rope(vision, width))
        # A program's layers all see the same windows, so each run of like layers is a stack.
        runs = [
            (is_windowed, [_load_layer(shape, weights.under(f"blocks.{index}"), backend) for index in run])
            for is_windowed, run in groupby(range(vision.depth), lambda i: i not in vision.fullatt_block_indexes)
        ]
        self._stacks = [(is_windowed, Stack(backend, layers, one_of=len(runs))) for is_windowed, layers in runs]
        norm, merged = rms_norm(weights, "merger.ln_q", width, EPS), width * vision.spatial_merge_size**2
        self._merge = Merger(backend, norm, weights.under("merger.mlp"), ("0", "2"), merged, vision.out_hidden_size)

    def __call__(self, frames: Tensor) -> Tensor:
        vision, merge = self._vision, self._vision.spatial_merge_size
        positions = patch_positions(frames, vision)
        side = vision.window_size // vision.patch_size // merge * merge  # in patches, and whole tokens
        rows, columns = positions[:, 1] // side, positions[:, 2] // side
        window_of, order = (rows * (columns.max() + 1) + columns).sort(stable=True)
        windows, positions = window_of.bincount().tolist(), positions[order]
        hidden = self._embed(patches_of(frames, vision)[order])
        for is_windowed, stack in self._stacks:
            hidden = stack(hidden, positions, windows if is_windowed else ())
        return self._merge(hidden)[order[:: merge**2].argsort().to(hidden.device)]
