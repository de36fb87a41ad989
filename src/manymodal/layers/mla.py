"""Multi-head latent attention."""

from dataclasses import dataclass

from manymodal.backends.cache import CacheSpec, KVCache
from manymodal.backends.ops import LoweredLatentAttention, Matrix, Norm, Program
from manymodal.layers.residual import HIDDEN, add_branch


@dataclass(frozen=True)
class Mla:
    norm: Norm
    compress_query: tuple[Matrix, Norm] | None
    query: Matrix
    latent: Matrix
    attention: LoweredLatentAttention
    out: Matrix
    cache_spec: CacheSpec

    def add_to(self, program: Program, cache: KVCache) -> None:
        if self.compress_query:
            compress, norm = self.compress_query
            program.linear(HIDDEN, "compressed query", compress, norm=self.norm)
            program.linear("compressed query", "queries", self.query, norm=norm)
        else:
            program.linear(HIDDEN, "queries", self.query, norm=self.norm)
        program.linear(HIDDEN, "latent", self.latent, norm=self.norm)
        self.attention.add_to(program, "queries", "latent", "attended", cache)
        add_branch(program, "attended", self.out)
