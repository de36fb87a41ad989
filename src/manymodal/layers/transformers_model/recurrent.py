"""Hands a module's recurrent mixers, such as Mamba's, the states that the engine keeps for each sequence."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from manymodal.backends.cache import NO_STATE, CacheSpec
from manymodal.backends.step import Step
from manymodal.layers.transformers_model.matrices import adapters_of_rows

# Is given [sequences, rows, width] and a transformers cache for those sequences.
Mix = Callable[[Tensor, Any], Tensor]
# Is given a mixer's number, its `Mix` and a step's [1, rows, width].
Recur = Callable[[int, Mix, Tensor], Tensor]

_KINDS = ("conv_states", "recurrent_states")
_MOST_STATES = 8  # of each kind, in one layer


class StatePart(NamedTuple):
    kind: str
    number: int
    shape: tuple[int, ...]


StateLayout = Sequence[StatePart]


def cache_spec_of(layout: StateLayout) -> CacheSpec:
    return CacheSpec(state_size=sum(math.prod(part.shape) for part in layout))


def _cache_of(layer: Any) -> Any:
    """Whichever layer a mixer asks for is this one."""
    cache = transformers.Cache(layers=[])
    cache.layers = defaultdict(lambda: layer)
    return cache


class StateRecorder:
    """Notes what each mixer keeps, in a forward pass over one whole sequence."""

    def __init__(self) -> None:
        self.layouts: dict[int, StateLayout] = {}

    def __call__(self, number: int, mix: Mix, x: Tensor) -> Tensor:
        mixed = mix(x, _cache_of(layer := LinearAttentionLayer(_MOST_STATES)))
        self.layouts[number] = [
            StatePart(kind, index, tuple(state.shape[1:]))
            for kind in _KINDS
            for index, state in getattr(layer, kind).items()
            if state is not None
        ]
        return mixed


def _layer_holding(states: Tensor, layout: StateLayout) -> Any:
    """Its tensors are views of `states`, which the mixer updates in place."""
    layer = LinearAttentionLayer(_MOST_STATES)
    values = states.split([math.prod(part.shape) for part in layout], dim=1)
    for (kind, number, shape), flat in zip(layout, values, strict=True):
        getattr(layer, kind)[number] = flat.view(-1, *shape)
        getattr(layer, f"is_{kind}_initialized")[number] = layer.has_previous_state[number] = True
        if kind == "conv_states":
            layer.conv_kernel_size[number] = shape[-1]
    return layer


class _Batch(NamedTuple):
    rows: slice
    reads: Sequence[int]
    writes: Sequence[int]


def _batches(step: Step) -> Iterator[_Batch]:
    """Neighbours with equally many rows go together, so all the decoding ones do."""
    counts, first = step.query_starts.diff().tolist(), 0
    for count, alike in groupby(zip(counts, step.states.tolist(), strict=True), key=lambda pair: pair[0]):
        reads, writes = zip(*(states for _, states in alike), strict=True)
        yield _Batch(slice(first, first := first + count * len(reads)), reads, writes)


def recur_over(step: Step, kept: Mapping[int, tuple[StateLayout, Tensor]]) -> Recur:
    """`kept` has each mixer's layout and states, by its number."""
    batches = list(_batches(step)) if kept else []

    def recur(number: int, mix: Mix, x: Tensor) -> Tensor:
        (layout, states), mixed = kept[number], []
        blank = states.new_zeros(()).expand(states.shape[1])
        for rows, reads, writes in batches:
            own = torch.stack([blank if read == NO_STATE else states[read] for read in reads]).to(x.device)
            with adapters_of_rows(rows):
                y = mix(x[0, rows].unflatten(0, (len(reads), -1)), _cache_of(_layer_holding(own, layout)))
            mixed.append(y.flatten(0, 1))
            for write, state in zip(writes, own, strict=True):
                if write != NO_STATE:
                    states[write] = state
        return torch.cat(mixed)[None]

    return recur
