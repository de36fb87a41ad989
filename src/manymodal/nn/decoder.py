"""The one decoder that the batched engine runs, whatever parts a family built it from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from manymodal.kernels.interface import BLOCK_TOKENS, Kernels, Matrix, Norm, Program
from manymodal.nn.blocks import HIDDEN, Layer
from manymodal.nn.rotary import Rotary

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

    def body_program(self, max_rows: int, cache_blocks: int) -> Program:
        """From embeddings to hidden states, over a new KV cache."""
        program = self.kernels.program(max_rows)
        for index, layer in enumerate(self.layers):
            layer.add_to(program, self.kernels.for_layer(index).kv_cache(layer.attention.cached_heads, cache_blocks))
        return program

    def head_program(self, max_rows: int) -> Program:
        """From hidden states to logits."""
        program = self.kernels.program(max_rows)
        program.linear(HIDDEN, "logits", self.head, norm=self.final_norm)
        return program


@dataclass(frozen=True)
class BatchedModel:
    decoder: Decoder
    encode_media: MediaEncoder | None = None
