"""The gated delta net: linear attention, whose cache is a recurrent state of one size at any length."""

from dataclasses import dataclass

from torch import Tensor

from manymodal.backends.cache import CacheSpec
from manymodal.backends.ops import DeltaNet, Matrix, Norm, Program
from manymodal.layers.residual import HIDDEN, add_branch


@dataclass(frozen=True)
class GatedDeltaNet:
    norm: Norm
    qkvz: Matrix
    gates: Matrix  # apart from `qkvz`, since it is not quantized
    spec: DeltaNet
    out: Matrix

    @property
    def cache_spec(self) -> CacheSpec:
        return self.spec.shape.cache_spec

    def add_to(self, program: Program, cache: Tensor) -> None:
        program.linear(HIDDEN, "qkvz", self.qkvz, norm=self.norm)
        program.linear(HIDDEN, "delta gates", self.gates, norm=self.norm)
        program.delta_net("qkvz", "delta gates", "recalled", self.spec, cache)
        add_branch(program, "recalled", self.out)
