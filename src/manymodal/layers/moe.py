"""The mixture of SwiGLU experts, and its tensors as Qwen and DeepSeek name them."""

from dataclasses import dataclass, replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.ops import Backend, Matrix, MatrixStack, Norm, Program, Routing
from manymodal.layers.residual import HIDDEN
from manymodal.weights.store import Weights
from manymodal.weights.weight import Weight

_STACKED_UP, _STACKED_DOWN = "experts.gate_up_proj", "experts.down_proj"


@dataclass(frozen=True)
class MixtureOfExperts:
    norm: Norm
    router: Matrix
    routing: Routing
    up: MatrixStack
    down: MatrixStack

    def add_to(self, program: Program) -> None:
        program.linear(HIDDEN, "router logits", self.router, norm=self.norm)
        program.experts(HIDDEN, "router logits", self.routing, self.up, self.down, self.norm)


def _slice(gate: Weight, up: Weight, down: Weight, start: int, size: int) -> tuple[Weight, Weight]:
    """So many of an MLP's inner channels, as an expert. Those past its end are zeros."""
    if gate.outputs == size:
        return Weight.fuse([gate, up]), down
    missing = max(start + size - gate.outputs, 0)
    halves = [half.rows(start, start + size) for half in (gate, up)]
    down = down.columns(start, start + size - missing)
    if missing:
        halves = [half.mapped(size, half.inputs, lambda x: F.pad(x, (0, 0, 0, missing))) for half in halves]
        down = down.mapped(down.outputs, size, lambda x: F.pad(x, (0, missing)))
    return Weight.fuse(halves), down


def _as_experts(mlp: Weights, name: str, inner: int, size: int, width: int) -> list[tuple[Weight, Weight]]:
    """An MLP is the sum of its slices, so a wide shared one runs as several experts of the common size."""
    gate, up = (mlp.matrix(f"{name}.{half}_proj", inner, width) for half in ("gate", "up"))
    down = mlp.matrix(f"{name}.down_proj", width, inner)
    return [_slice(gate, up, down, start, size) for start in range(0, inner, size)]


def _unstacked(mlp: Weights, prefix: str, count: int, size: int, width: int) -> list[tuple[Weight, Weight]]:
    """From one tensor for all the experts' gates and ups, and one for their downs."""
    shapes = {_STACKED_UP: (2 * size, width), _STACKED_DOWN: (width, size)}
    # Qwen3-VL's are published with the inputs first. One of the two may be square, but never both.
    stored = [(info.shape[1:], shape) for name, shape in shapes.items() if (info := mlp.stored.get(prefix + name))]
    is_transposed = any(found == shape[::-1] != shape for found, shape in stored)

    def matrices(name: str, shape: tuple[int, int]) -> list[Weight]:
        if f"{name}.0.weight" in mlp:  # a quantized format shows each expert by itself
            return [mlp.matrix(f"{name}.{index}", *shape) for index in range(count)]
        read = mlp.reader(name, count, *shape[:: -1 if is_transposed else 1])

        def one(index: int) -> Tensor:
            return read()[index].T.contiguous() if is_transposed else read()[index]

        return [Weight.computed(*shape, partial(one, index), prefix + name) for index in range(count)]

    return list(zip(*(matrices(name, shape) for name, shape in shapes.items()), strict=True))


def load_experts(
    mlp: Weights, backend: Backend, norm: Norm, routing: Routing, size: int, shared: tuple[str, int]
) -> MixtureOfExperts:
    """`size` is an expert's inner width, and `shared` the name and inner width of the MLP that every token runs."""
    width, count = len(norm.weight), routing.experts
    gates = {"gate": count} | ({"shared_expert_gate": 1} if routing.gated_shared else {})
    router, _ = mlp.linear(gates, width, bias=False)
    if any(name in mlp for name in (_STACKED_UP, _STACKED_DOWN, f"{_STACKED_UP}.0.weight")):
        experts = _unstacked(mlp, router.source.removesuffix("gate.weight"), count, size, width)
    else:
        experts = [one for index in range(count) for one in _as_experts(mlp, f"experts.{index}", size, size, width)]
    if shared[1]:
        experts += _as_experts(mlp, *shared, size, width)
    return MixtureOfExperts(
        norm,
        backend.matrix(router),
        replace(routing, shared=len(experts) - count),
        backend.stack([up for up, _ in experts], "swiglu"),
        backend.stack([down for _, down in experts]),
    )
