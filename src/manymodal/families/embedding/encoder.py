"""What the text encoders on our kernels share. A batch's inputs lie end to end, so nothing is spent on padding."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from manymodal.backends.cache import BLOCK_TOKENS, KVCache, Window, blocks_for
from manymodal.backends.ops import Attention, Backend, Norm
from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.backends.step import Segment, Step, step_of
from manymodal.layers.residual import HIDDEN, Layer
from manymodal.weights.store import Weights

Inputs = Sequence[Sequence[int]]
# The place in an input of the one token whose state is read.
PickToken = Callable[[Sequence[int]], int]


def first_token(ids: Sequence[int]) -> int:
    return 0


def last_token(ids: Sequence[int]) -> int:
    return len(ids) - 1


class ProgramEncoder(ABC):
    """Gives [tokens, width] for each input, or [1, width] with `only`, which spares the others the last MLP."""

    prefixes: Sequence[str] = ("model",)  # that its tensors have in a checkpoint with a head
    marker: str  # the name of one of those tensors, less the prefix

    def __init__(
        self,
        config: Any,
        weights: Weights,
        backend: Backend,
        most_tokens: int,
        most_inputs: int,
        only: PickToken | None,
    ) -> None:
        self._config, self._backend, self._only = config, backend, only
        self._program = backend.program(most_tokens)
        self._most_inputs = most_inputs
        self._blocks = most_tokens // BLOCK_TOKENS + most_inputs
        self._windows: set[Window | None] = set()
        self._cache: KVCache | None = None
        body = self.body_of(weights)
        assert body is not None
        self._last_norm = place_norm(self._build(body), backend.device)

    @classmethod
    def body_of(cls, weights: Weights) -> Weights | None:
        """None if the tensors have names that only transformers can make sense of."""
        return next((body for body in (weights, *map(weights.under, cls.prefixes)) if cls.marker in body), None)

    @classmethod
    @abstractmethod
    def missing_feature(cls, config: Any) -> str | None: ...

    @abstractmethod
    def _build(self, weights: Weights) -> Norm:
        """Lists the operations, from and to the buffer HIDDEN. Returns the norm that follows them."""

    @abstractmethod
    def _embed(self, ids: Tensor, inputs: Inputs) -> Tensor:
        """In float32. `ids` are those of all the inputs, on the device."""

    def __call__(self, inputs: Inputs) -> Sequence[Tensor]:
        lengths, blocks = [len(tokens) for tokens in inputs], itertools.count()
        tables = (list(itertools.islice(blocks, blocks_for(length))) for length in lengths)
        segments = [
            Segment(0, n, dict.fromkeys(self._windows, table)) for n, table in zip(lengths, tables, strict=True)
        ]
        starts = itertools.accumulate(lengths, initial=0)
        kept = [start + self._only(x) for start, x in zip(starts, inputs, strict=False)] if self._only else []
        ids = torch.tensor([*itertools.chain.from_iterable(inputs)], device=self._backend.device)
        states = self._run(self._embed(ids, inputs), step_of(segments, logit_rows=kept))
        return apply_norm(states, self._last_norm).split(1 if kept else lengths)

    def _run(self, embedded: Tensor, step: Step) -> Tensor:
        return self._program.run({HIDDEN: embedded}, step)

    def _table(self, weights: Weights, name: str, rows: int) -> Tensor:
        stored = weights.tensor(f"{name}.weight", rows, self._config.hidden_size)
        return stored.to(self._backend.device, self._backend.dtype)

    def _cache_for(self, spec: Attention) -> KVCache:
        """No layer reads another's keys, so one cache does for all."""
        self._windows.add(spec.window)
        self._cache = self._cache or self._backend.kv_cache(spec.cache_spec, self._blocks)
        return self._cache

    def _after_attention(self, index: int, buffer: str) -> None:
        if self._only and index == self._config.num_hidden_layers - 1:
            self._program.keep_logit_rows(buffer)

    def _add_layer(self, index: int, layer: Layer, spec: Attention) -> None:
        layer.attention.add_to(self._program, self._cache_for(spec))
        self._after_attention(index, HIDDEN)
        layer.mlp.add_to(self._program)
