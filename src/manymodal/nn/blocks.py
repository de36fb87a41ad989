"""The parts that transformer layers are assembled from. Each adds its result to the residual stream."""

from dataclasses import dataclass
from typing import Protocol

from manymodal.kernels.interface import Attention, Heads, KVCache, Matrix, Norm, Program

HIDDEN = "hidden"


class AttentionPart(Protocol):
    @property
    def cached_heads(self) -> Heads:
        """The shape of what this part keeps for each token."""

    def add_to(self, program: Program, cache: KVCache) -> None: ...


class FeedForwardPart(Protocol):
    def add_to(self, program: Program) -> None: ...


@dataclass(frozen=True)
class Layer:
    attention: AttentionPart
    feed_forward: FeedForwardPart

    def add_to(self, program: Program, cache: KVCache) -> None:
        self.attention.add_to(program, cache)
        self.feed_forward.add_to(program)


@dataclass(frozen=True)
class GroupedQueryAttention:
    norm: Norm
    qkv: Matrix
    spec: Attention
    out: Matrix

    @property
    def cached_heads(self) -> Heads:
        return self.spec.heads

    def add_to(self, program: Program, cache: KVCache) -> None:
        program.linear(HIDDEN, "qkv", self.qkv, norm=self.norm)
        program.attention("qkv", "attended", self.spec, cache)
        program.linear("attended", HIDDEN, self.out, accumulate=True)


@dataclass(frozen=True)
class DenseFeedForward:
    norm: Norm
    up: Matrix
    down: Matrix

    def add_to(self, program: Program) -> None:
        program.linear(HIDDEN, "expanded", self.up, norm=self.norm)
        program.linear("expanded", HIDDEN, self.down, accumulate=True)
