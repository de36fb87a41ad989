"""The dense MLP. Its activation, gated or not, belongs to the first matrix."""

from dataclasses import dataclass

from manymodal.backends.ops import Matrix, Norm, Program
from manymodal.layers.residual import HIDDEN, add_branch


@dataclass(frozen=True)
class Mlp:
    norm: Norm | None
    up: Matrix
    down: Matrix
    post_norm: Norm | None = None

    def add_to(self, program: Program) -> None:
        program.linear(HIDDEN, "expanded", self.up, norm=self.norm)
        add_branch(program, "expanded", self.down, self.post_norm)
