"""Matrices as PyTorch tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.ops import GATED, Activation, LowRank, Matrix, MatrixStack

Product = Callable[[Tensor], Tensor]


def _activate(y: Tensor, activation: Activation) -> Tensor:
    match activation:
        case "swiglu":
            gate, up = y.chunk(2, dim=-1)
            return F.silu(gate) * up
        case "geglu" | "geglu_erf":
            gate, up = y.chunk(2, dim=-1)
            return _activate(gate, "gelu_tanh" if activation == "geglu" else "gelu") * up
        case "gelu":
            return F.gelu(y)
        case "gelu_tanh":
            return F.gelu(y, approximate="tanh")
        case "quick_gelu":
            return y * (1.702 * y).sigmoid()
    return y


@dataclass
class PlainMatrix(Matrix):
    weight: Tensor  # only a shape if it is quantized; with three dimensions, it maps each run of columns by itself
    bias: Tensor | None = None
    activation: Activation = "none"
    quantized: Product | None = None
    adapters: dict[int, Sequence[LowRank]] = field(default_factory=dict)

    def lookup(self, ids: Tensor) -> Tensor:
        return self.weight[ids.to(self.weight.device, non_blocking=True)].float()

    def apply(self, x: Tensor) -> Tensor:
        return _activate(self._product(x.to(self.weight)), self.activation).to(x.device)

    def set_adapter(self, adapter: int, updates: Sequence[LowRank]) -> None:
        self.adapters.pop(adapter, None)
        if updates:
            device = self.weight.device
            self.adapters[adapter] = [LowRank(first, down.to(device), up.to(device)) for first, down, up in updates]

    def apply_adapted(self, x: Tensor, adapters: Tensor) -> Tensor:
        placed = x.to(self.weight)
        y = self._product(placed)
        for adapter in self.adapters.keys() & adapters.tolist():
            rows = (adapters == adapter).nonzero()[:, 0].to(y.device)
            own = placed[rows].float()
            for first, down, up in self.adapters[adapter]:
                y[rows, first : first + len(up)] += own @ down.float().T @ up.float().T
        return _activate(y, self.activation).to(x.device)

    def _product(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 3:
            return torch.einsum("rgi,goi->rgo", x.unflatten(1, (len(self.weight), -1)), self.weight).flatten(1).float()
        if self.quantized:
            return self.quantized(x).float() + (0 if self.bias is None else self.bias)
        return F.linear(x, self.weight, self.bias).float()


def places_by_expert(experts: Tensor, count: int) -> Iterator[tuple[int, Tensor]]:
    """Each expert that was chosen, with its places in the flattened choices."""
    chosen = experts.flatten()
    places = chosen.argsort().split(chosen.bincount(minlength=count).tolist())
    return ((expert, found) for expert, found in enumerate(places) if len(found))


@dataclass(eq=False)
class PlainStack(MatrixStack):
    matrices: Sequence[PlainMatrix]
    stacked: Tensor | None  # of which they are views, unless they are quantized

    @property
    def activation(self) -> Activation:
        return self.matrices[0].activation

    def apply(self, x: Tensor, experts: Tensor) -> Tensor:
        if not experts.numel():
            return x.new_empty(0, len(self.matrices[0].weight) // (2 if self.activation in GATED else 1))
        places, results = [], []
        for expert, found in places_by_expert(experts, len(self.matrices)):
            places.append(found)
            results.append(self.matrices[expert].apply(x[found // experts.shape[1]]))
        return torch.cat(results)[torch.cat(places).argsort()]
