"""Latent attention in its absorbed form, for a backend with no kernel of its own for it.

The matrix that would expand the latent into keys is applied to each head's query instead, and the one that would
expand it into values is applied to each head's result. So the cache is read as it is.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.cache import KVCache
from manymodal.backends.ops import Attention, Heads, LatentAttention, Matrix, Program


class AbsorbedAttention:
    def __init__(self, spec: LatentAttention, by_head: Callable[[Tensor], Matrix]) -> None:
        """`by_head` makes a matrix of [heads, outputs, inputs], which maps each head's columns by themselves."""
        shape, rope = spec.shape, spec.shape.rope_size
        keys, values = spec.expand.dequantize().unflatten(0, (shape.heads, -1)).tensor_split([shape.nope_size], dim=1)
        into_latent = F.pad(keys.mT, (rope, 0, rope, 0))
        into_latent[:, :rope, :rope] = torch.eye(rope, device=keys.device)
        self._into_latent, self._from_latent = by_head(into_latent), by_head(F.pad(values, (rope, 0)))
        heads = Heads(shape.heads, 1, rope + shape.rank, latent=True)
        self._attention = Attention(heads, spec.scale, key_norm=spec.latent_norm, rope=spec.rope)

    def add_to(self, program: Program, queries: str, latent: str, target: str, cache: KVCache) -> None:
        program.linear(queries, "latent queries", self._into_latent)
        program.attention("latent queries", "attended latent", self._attention, cache, keys=latent)
        program.linear("attended latent", target, self._from_latent)
