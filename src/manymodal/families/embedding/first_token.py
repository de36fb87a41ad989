"""Attention for each input's first token alone, which is all that BERT's classifier reads of the last layer.

With one query, the key matrix can be applied to the query, and the value matrix to the mixed states. So the other
tokens need neither keys nor values, and the last layer costs them next to nothing.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.ops import Attention, Backend, Norm
from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.weights.store import Weights


class FirstTokenAttention:
    def __init__(self, spec: Attention, norm: Norm, weights: Weights, backend: Backend) -> None:
        heads, width = spec.heads.query, spec.heads.query * spec.heads.size
        query, (key, _), value = (weights.linear({name: width}, width, bias=True) for name in ("query", "key", "value"))
        self._query, self._value = backend.matrix(*query), backend.matrix(*value)
        # The keys' bias adds the same to each of a head's scores, so the softmax ignores it.
        self._key = backend.matrix(key.mapped(width, width, lambda matrix: matrix.T.contiguous()), role="exact")
        self._own_channels = torch.eye(heads).repeat_interleave(spec.heads.size, 1)  # [heads, width]
        self._norm, self._scale = place_norm(norm, backend.device), spec.scale

    def __call__(self, sums: Tensor, lengths: Sequence[int]) -> Tensor:
        """[inputs, width], from the inputs' rows before their norm."""
        inputs = apply_norm(sums, self._norm).split(list(lengths))
        queries = self._key.apply(self._query.apply(torch.stack([x[:1] for x in inputs])) * self._own_channels)
        mixed = [F.softmax(q @ x.T * self._scale, 1) @ x for q, x in zip(queries, inputs, strict=True)]
        return (self._value.apply(torch.stack(mixed)) * self._own_channels).sum(1)
