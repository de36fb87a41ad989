"""A transformer layer is two parts, each of which adds its result to the residual stream."""

from dataclasses import dataclass
from typing import Any, Protocol

from manymodal.backends.cache import CacheSpec, KVCache
from manymodal.backends.ops import Matrix, Norm, Program

HIDDEN = "hidden"


class AttentionPart(Protocol):
    @property
    def cache_spec(self) -> CacheSpec: ...

    def add_to(self, program: Program, cache: Any) -> None:
        """`cache` is what its spec asks for: a `KVCache`, or a tensor of recurrent states."""


class MlpPart(Protocol):
    def add_to(self, program: Program) -> None: ...


@dataclass(frozen=True)
class Layer:
    attention: AttentionPart
    mlp: MlpPart

    def add_to(self, program: Program, cache: KVCache) -> None:
        self.attention.add_to(program, cache)
        self.mlp.add_to(program)


def add_branch(program: Program, source: str, matrix: Matrix, post_norm: Norm | None = None) -> None:
    """Add post_norm(matrix(source)) to the stream."""
    if post_norm is None:
        return program.linear(source, HIDDEN, matrix, accumulate=True)
    program.linear(source, "branch", matrix)
    return program.add_normed("branch", HIDDEN, post_norm)
