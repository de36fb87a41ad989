"""What each layer keeps of past tokens. This is the one source of a cache's size."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_TOKENS = 16
NO_BLOCK = -1  # in a block table, for one that a window has left behind
NO_STATE = -1  # a recurrent state that is read as zeros, or that is not written
STATES_PER_SEQUENCE = 2  # a step reads one and writes the other
FEWEST_WINDOWS = 8  # or a cache of one context would let only one long sequence run at a time

_PREFILL_ROOM = 256  # tokens beside a window
_STATES_WITH_SNAPSHOTS = 5  # for each sequence, with those of its media, its prompt and its reply
_FEWEST_STATES = 48  # or a cache of one long context would let only one sequence run at a time
_BLOCKS_OF_NOTHING = 2**16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Window(NamedTuple):
    """A token sees the last `size` tokens, itself included, or if `chunked` those of its own chunk of that size."""

    size: int
    chunked: bool = False

    def within(self, context_length: int) -> "Window | None":
        """None if it hides nothing."""
        return self if self.size < context_length else None


def first_visible(window: Window | None, position: int) -> int:
    if window is None:
        return 0
    return position - position % window.size if window.chunked else max(position - window.size + 1, 0)


@dataclass(frozen=True)
class CacheSpec:
    """What one layer keeps."""

    kv_heads: int = 0
    head_size: int = 0
    window: Window | None = None
    latent: bool = False  # the keys serve as the values too, so only they are kept
    shared_with: int | None = None  # it reads that earlier layer's cache, and keeps nothing itself
    state_size: int = 0  # a recurrent layer keeps so many float32 values for a sequence, and no blocks

    @property
    def values_per_token(self) -> int:
        if self.state_size or self.shared_with is not None:
            return 0
        return (1 if self.latent else 2) * self.kv_heads * self.head_size

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        scales = self.values_per_token // self.head_size if dtype == torch.int8 and self.head_size else 0
        return self.values_per_token * dtype.itemsize + scales * torch.float32.itemsize

    @property
    def hadamard_size(self) -> int:
        """Keys have a few huge channels, so for int8 each run of this many is mixed, in keys and queries alike."""
        return 1 if self.latent else math.gcd(self.head_size, 128)


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, in a layout private to the backend that made it."""

    keys: Tensor
    values: Tensor
    scales: Tensor | None = None  # for int8, in which each token has one for its key and its value in every head


class CacheLayout:
    """Layers with the same window form a group. Each group has a pool of blocks, and a table in each sequence.

    The recurrent layers have one pool of states. A model with no attention still has blocks, which take no memory
    and only record the prefixes that have been seen.
    """

    def __init__(self, specs: Iterable[CacheSpec], dtype: torch.dtype, bidirectional_span: int = 0) -> None:
        self.block_bytes: Counter[Window | None] = Counter()
        self.state_bytes = 0
        self._bidirectional_span = bidirectional_span
        for spec in specs:
            self.state_bytes += spec.state_size * torch.float32.itemsize
            if size := spec.bytes_per_token(dtype):
                self.block_bytes[spec.window] += size * BLOCK_TOKENS
        if not self.block_bytes:
            self.block_bytes[None] = 0

    def bytes_for(self, tokens: int, windows: int = 1) -> int:
        """What one sequence needs. With more `windows`, so many sequences can share those tokens."""
        return self._bytes_of_blocks(tokens, windows) + STATES_PER_SEQUENCE * self.state_bytes

    def most_bytes(self, context_length: int, sequences: int) -> int:
        """More would be of little use."""
        return sequences * (self._bytes_of_blocks(context_length) + _STATES_WITH_SNAPSHOTS * self.state_bytes)

    def bytes_for_neighbours(self, sequences: int) -> int:
        """The states, beside one sequence's, that batching and snapshots should not go without."""
        return (min(_STATES_WITH_SNAPSHOTS * sequences, _FEWEST_STATES) - STATES_PER_SEQUENCE) * self.state_bytes

    def longest_context(self, size: int, most: int) -> int:
        """That which `size` bytes hold, up to `most`."""
        lengths = range(BLOCK_TOKENS, most + BLOCK_TOKENS, BLOCK_TOKENS)
        return min(bisect_right(lengths, size, key=self.bytes_for) * BLOCK_TOKENS, most)

    def states_in(self, size: int, context_length: int, sequences: int) -> int:
        """They take half of `size`, or what the blocks have no use for, but leave room for one whole context."""
        if not self.state_bytes:
            return 0
        one_context = self._bytes_of_blocks(context_length)
        share = min(max(size // 2, size - sequences * one_context), size - one_context)
        return max(min(share // self.state_bytes, _STATES_WITH_SNAPSHOTS * sequences), STATES_PER_SEQUENCE)

    def divide(self, size: int, context_length: int, sequences: int) -> dict[Window | None, int]:
        """Each pool's blocks. Short sequences fill all alike, so they are as equal as one whole context allows."""
        if not self.block_bytes.total():
            return {None: blocks_for(context_length) + _BLOCKS_OF_NOTHING}
        size -= self.states_in(size, context_length, sequences) * self.state_bytes
        needs = {window: self._blocks_needed(window, context_length) for window in self.block_bytes}
        widest = max(needs, key=lambda window: (window is None, window))

        def pools(level: int) -> dict[Window | None, int]:
            return {w: max(need, level if w == widest else min(level, sequences * need)) for w, need in needs.items()}

        def cost(level: int) -> int:
            return sum(self.block_bytes[window] * blocks for window, blocks in pools(level).items())

        return pools(bisect_right(range(1, size + 1), size, key=cost))

    def _bytes_of_blocks(self, tokens: int, windows: int = 1) -> int:
        return sum(
            size * min(windows * self._blocks_needed(window, tokens), blocks_for(tokens))
            for window, size in self.block_bytes.items()
        )

    def _blocks_needed(self, window: Window | None, tokens: int) -> int:
        if window is None:
            return blocks_for(tokens)
        room = max(min(window.size, _PREFILL_ROOM), self._bidirectional_span)
        return min(blocks_for(tokens), blocks_for(window.size + room) + 1)
