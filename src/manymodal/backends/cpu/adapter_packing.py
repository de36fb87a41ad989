"""Lays out one LoRA adapter's factors for one matrix. csrc/ops.h describes the layout."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.cpu.packing import PANEL, SIDE, PackedWeights, Take, pad
from manymodal.backends.ops import GATED, LowRank

_RANKS_TOGETHER = 4


class PackedUpdate(NamedTuple):
    up: Tensor
    first_side: int
    end_side: int
    first_rank: int
    rank: int


def within(updates: Sequence[LowRank], start: int, count: int) -> Iterator[LowRank]:
    """What they add to so many outputs from `start` on, which counts as 0."""
    for first, down, up in updates:
        if len(kept := up[max(start - first, 0) : max(start + count - first, 0)]):
            yield LowRank(max(first - start, 0), down, kept)


def check_fit(updates: Sequence[LowRank], inputs: int, outputs: int) -> None:
    for first, down, up in updates:
        if down.shape != (up.shape[1], inputs) or not 0 <= first <= outputs - len(up):
            raise ValueError(
                f"factors of {list(up.shape)} and {list(down.shape)} from output {first} on "
                f"do not fit a matrix of [{outputs}, {inputs}]"
            )


def _in_pairs(values: Tensor, take: Take) -> Tensor:
    """The two runs of 16 in each 32 values, as a square holds two steps."""
    pairs = values.reshape(-1, 2, SIDE)
    ordered = pairs if values.dtype == torch.float32 else pairs.mT
    return take(values.nbytes).view(values.dtype).view(ordered.shape).copy_(ordered)


def pack_adapter(
    updates: Sequence[LowRank], weights: PackedWeights, dtype: torch.dtype, take: Take
) -> tuple[Tensor, list[PackedUpdate]]:
    """All the down factors as one, and each up factor."""
    downs, packed, first_rank = [], [], 0
    for update in updates:
        down = pad(update.down.to("cpu", dtype), 0, _RANKS_TOGETHER)
        for half in range(2 if weights.activation in GATED else 1):
            for first, _, up in within([update], half * weights.outputs, weights.outputs):
                aligned = pad(F.pad(up.to("cpu", dtype), [0, len(down) - up.shape[1], first % SIDE, 0]), 0, SIDE)
                by_side, side = aligned.unflatten(0, (-1, SIDE)).mT, half * weights.panels + first // SIDE
                packed.append(PackedUpdate(_in_pairs(by_side, take), side, side + len(by_side), first_rank, len(down)))
        downs.append(down)
        first_rank += len(down)
    by_chunk = pad(torch.cat(downs), 1, PANEL).unflatten(1, (-1, PANEL)).unflatten(0, (-1, _RANKS_TOGETHER))
    return _in_pairs(by_chunk.transpose(1, 2), take), packed
