"""The one decoder that the batched engine runs, whatever parts a family built it from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from manymodal.backends.ops import BLOCK_TOKENS, Kernels, Matrix, Norm, Program
from manymodal.layers.attention import HIDDEN, Layer, MixtureOfExperts
from manymodal.layers.rotary import Rotary

# Turns a media span's payload into [span length, hidden size].
MediaEncoder = Callable[[Any], Tensor]


@dataclass(frozen=True)
class Decoder:
    kernels: Kernels
    embedding: Matrix
    rotary: Rotary
    layers: Sequence[Layer]
    final_norm: Norm
    head: Matrix

    @property
    def bytes_per_block(self) -> int:
        width = sum(layer.attention.cached_heads.cached_width for layer in self.layers)
        return width * BLOCK_TOKENS * self.kernels.dtype.itemsize

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.feed_forward, MixtureOfExperts) for layer in self.layers)

    def body_program(self, max_rows: int, cache_blocks: int) -> Program:
        """From embeddings through the last attention, over a new KV cache."""
        program = self.kernels.program(max_rows)
        for index, layer in enumerate(self.layers):
            cache = self.kernels.for_layer(index).kv_cache(layer.attention.cached_heads, cache_blocks)
            (layer.attention if index == len(self.layers) - 1 else layer).add_to(program, cache)
        return program

    def head_program(self, max_rows: int) -> Program:
        """From there to logits. No other token depends on this part, so most of a prompt skips it."""
        program = self.kernels.program(max_rows)
        self.layers[-1].feed_forward.add_to(program)
        program.linear(HIDDEN, "logits", self.head, norm=self.final_norm)
        return program


@dataclass(frozen=True)
class BatchedModel:
    decoder: Decoder
    encode_media: MediaEncoder | None = None
