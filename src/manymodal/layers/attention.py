"""Multi-head and grouped-query attention."""

from dataclasses import dataclass

from manymodal.backends.cache import CacheSpec, KVCache
from manymodal.backends.ops import Attention, Matrix, Norm, Program
from manymodal.layers.residual import HIDDEN, add_branch


@dataclass(frozen=True)
class SelfAttention:
    norm: Norm | None
    qkv: Matrix
    spec: Attention
    out: Matrix
    post_norm: Norm | None = None

    @property
    def cache_spec(self) -> CacheSpec:
        return self.spec.cache_spec

    def add_to(self, program: Program, cache: KVCache) -> None:
        program.linear(HIDDEN, "qkv", self.qkv, norm=self.norm)
        program.attention("qkv", "attended", self.spec, cache)
        add_branch(program, "attended", self.out, self.post_norm)


class GatedAttention(SelfAttention):
    """After v, `qkv` gives a gate for each channel of the result."""

    def add_to(self, program: Program, cache: KVCache) -> None:
        heads = self.spec.heads
        program.linear(HIDDEN, "qkv and gate", self.qkv, norm=self.norm)
        program.columns("qkv and gate", "qkv", 0, heads.qkv_width)
        program.columns("qkv and gate", "gate", heads.qkv_width, heads.qkv_width + heads.query * heads.size)
        program.attention("qkv", "attended", self.spec, cache)
        program.sigmoid_gate("gate", "attended")
        add_branch(program, "attended", self.out, self.post_norm)
