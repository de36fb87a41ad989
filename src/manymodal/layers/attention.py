"""The parts that transformer layers are assembled from. Each adds its result to the residual stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from manymodal.backends.ops import Attention, Heads, KVCache, Matrix, Norm, Program, Routing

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


@dataclass(frozen=True)
class LatentAttention:
    """MLA in its absorbed form: every head attends over one cached row of [rotary key, latent].

    The matrix that would expand the latent into keys is applied to each head's query instead, and the one that would
    expand it into values is applied to each head's result.
    """

    norm: Norm
    compress_query: tuple[Matrix, Norm] | None
    query: Matrix
    query_into_latent: Matrix
    latent: Matrix
    spec: Attention
    values_from_latent: Matrix
    out: Matrix

    @property
    def cached_heads(self) -> Heads:
        return self.spec.heads

    def add_to(self, program: Program, cache: KVCache) -> None:
        if self.compress_query:
            compress, norm = self.compress_query
            program.linear(HIDDEN, "compressed query", compress, norm=self.norm)
            program.linear("compressed query", "queries", self.query, norm=norm)
        else:
            program.linear(HIDDEN, "queries", self.query, norm=self.norm)
        program.linear("queries", "latent queries", self.query_into_latent)
        program.linear(HIDDEN, "latent", self.latent, norm=self.norm)
        program.attention("latent queries", "attended latent", self.spec, cache, keys="latent")
        program.linear("attended latent", "attended", self.values_from_latent)
        program.linear("attended", HIDDEN, self.out, accumulate=True)


@dataclass(frozen=True)
class MixtureOfExperts:
    norm: Norm
    router: Matrix
    routing: Routing
    up: Sequence[Matrix]
    down: Sequence[Matrix]

    def add_to(self, program: Program) -> None:
        program.linear(HIDDEN, "router logits", self.router, norm=self.norm)
        program.experts(HIDDEN, "router logits", self.routing, self.up, self.down, self.norm)
