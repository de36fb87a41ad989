"""Products on the GPU. Every matrix is a plain one too, so that the plain backend can take over."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.cuda.adapters import AdapterTable
from manymodal.backends.cuda.kernels.activation import activate
from manymodal.backends.cuda.kernels.experts import multiply_by_expert
from manymodal.backends.cuda.kernels.packed_product import multiply_packed, multiply_packed_by_expert
from manymodal.backends.cuda.kernels.routing import Assignment, assign
from manymodal.backends.cuda.kernels.unpacking import widen
from manymodal.backends.cuda.packing import Packed
from manymodal.backends.cuda.row_tables import AdapterTiles
from manymodal.backends.cuda.runtime import on_device
from manymodal.backends.ops import Activation, LowRank
from manymodal.backends.plain.matrices import PlainMatrix, PlainStack

# Each tile of rows unpacks the weights anew. For more rows than this, they are widened once and left to cuBLAS.
MOST_PACKED_ROWS = 512


class Owner(Protocol):
    """What a matrix needs of its backend."""

    uses_triton: bool

    def running_steps(self) -> AbstractContextManager[Any]: ...

    def adapter_tiles(self, adapters: Tensor, device: torch.device) -> AdapterTiles: ...

    def forget_adapted_graphs(self) -> None: ...


def _unpacking_product(packed: Packed, index: int, x: Tensor) -> Tensor:
    return torch.cat([F.linear(x, band.to(x.dtype)) for band in packed.bands(index)], dim=-1)


class UnpackingMatrix(PlainMatrix):
    """One of the matrices in `packed`, for the plain kernels. PyTorch unpacks it for each product."""

    def __init__(self, packed: Packed, index: int, bias: Tensor | None, activation: Activation) -> None:
        shape = packed.data.new_empty((), dtype=packed.dtype).expand(packed.outputs, packed.inputs)
        super().__init__(shape, bias, activation, partial(_unpacking_product, packed, index))
        self.packed = packed

    def lookup(self, ids: Tensor) -> Tensor:
        ((piece,),) = self.packed.pieces  # a table is one tensor
        return self.packed.unpacked(piece, ids.to(self.weight.device, non_blocking=True))


def _in_float32(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return F.linear(x.float(), weight.float())


class CudaMatrix(PlainMatrix):
    """It shares its weights and its adapters with `plain`, which never launches a Triton kernel."""

    def __init__(self, plain: PlainMatrix, gives_logits: bool, owner: Owner) -> None:
        """The sums of a router or a head, which give logits, are not rounded to 16 bits."""
        super().__init__(plain.weight, plain.bias, plain.activation, plain.quantized, plain.adapters)
        self.plain, self.gives_logits, self._owner = plain, gives_logits, owner
        self._table = AdapterTable(plain.weight.device, plain.weight.dtype, owner.forget_adapted_graphs)

    def blank_copy(self) -> "CudaMatrix":
        """With the same weights, and none of the adapters."""
        return CudaMatrix(replace(self.plain, adapters={}), self.gives_logits, self._owner)

    @torch.inference_mode()
    def set_adapter(self, adapter: int, updates: Sequence[LowRank]) -> None:
        with self._owner.running_steps():  # behind any step that the device has yet to finish
            super().set_adapter(adapter, self._table.set(adapter, updates))

    def apply_adapted(self, x: Tensor, adapters: Tensor) -> Tensor:
        if not (self._owner.uses_triton and x.numel()):
            return super().apply_adapted(x, adapters)
        if not self.adapters:
            return self.apply(x)
        return self._apply(x, self._owner.adapter_tiles(adapters, self.weight.device))

    def multiply(self, x: Tensor, adapters: AdapterTiles | None) -> Tensor:
        """Gives [rows, parts, outputs]. If it can, it leaves the parts to a later kernel that adds them up anyway."""
        parts = self._adapted_product(x, adapters)
        if self.activation == "none" and not self.gives_logits:
            return parts
        return activate(parts, self.activation, torch.float32 if self.gives_logits else x.dtype)[:, None]

    def _apply(self, x: Tensor, adapters: AdapterTiles | None) -> Tensor:
        with on_device(self.weight.device):
            parts = self._adapted_product(x.to(self.weight).reshape(-1, x.shape[-1]).contiguous(), adapters)
            y = activate(parts, self.activation, torch.float32)
        return y.to(x.device).view(*x.shape[:-1], -1)

    def _adapted_product(self, x: Tensor, adapters: AdapterTiles | None) -> Tensor:
        parts = self._parts(x)
        if adapters:
            self._table.add_to(parts[:, 0], x, adapters)
        return parts

    def _parts(self, x: Tensor) -> Tensor:
        """The product as [rows, parts, outputs]."""
        if not (self.quantized or self.gives_logits):
            return F.linear(x, self.weight, self.bias).contiguous()[:, None]
        y = self.quantized(x) if self.quantized else _in_float32(x, self.weight)
        return (y if self.bias is None else y + self.bias).contiguous()[:, None]


class PackedMatrix(CudaMatrix):
    def __init__(
        self, packed: Packed, bias: Tensor | None, activation: Activation, gives_logits: bool, owner: Owner
    ) -> None:
        super().__init__(UnpackingMatrix(packed, 0, bias, activation), gives_logits, owner)
        self.packed = packed

    def blank_copy(self) -> "PackedMatrix":
        return PackedMatrix(self.packed, self.bias, self.activation, self.gives_logits, self._owner)

    def apply(self, x: Tensor) -> Tensor:
        return self._apply(x, None) if self._owner.uses_triton and x.numel() else self.plain.apply(x)

    def lookup(self, ids: Tensor) -> Tensor:
        if not (self._owner.uses_triton and len(ids)):
            return self.plain.lookup(ids)
        assert len(self.packed.pieces[0]) == 1
        with on_device(self.weight.device):
            return widen(self.packed, ids.to(self.weight.device, non_blocking=True).contiguous())

    def _parts(self, x: Tensor) -> Tensor:
        if self.gives_logits or len(x) <= MOST_PACKED_ROWS:  # a head would be too large to widen
            return multiply_packed(x, self.packed, self.bias, torch.float32 if self.gives_logits else x.dtype)
        return F.linear(x, widen(self.packed), self.bias).contiguous()[:, None]


@dataclass(eq=False)
class FusedStack(PlainStack):
    owner: Owner
    packed: Packed | None = None  # in place of `stacked`

    def multiply(self, x: Tensor, assignment: Assignment, weights: Tensor | None = None) -> Tensor:
        """Gives a row for each place. `x` has one for each place too, or for each of the assignment's rows."""
        if self.packed:
            assert weights is None or self.activation == "none"
            parts = multiply_packed_by_expert(x, self.packed, assignment, weights)
            return activate(parts, self.activation, x.dtype)
        assert self.stacked is not None
        return multiply_by_expert(x, self.stacked, assignment, self.activation, weights)

    def apply(self, x: Tensor, experts: Tensor) -> Tensor:
        if not (self.owner.uses_triton and experts.numel()):
            return super().apply(x, experts)
        like = self.matrices[0].weight
        with on_device(like.device):
            assignment = assign(experts.to(like.device, torch.int32).contiguous(), len(self.matrices))
            y = self.multiply(x.to(like).contiguous(), assignment)
        return y.to(x.device, torch.float32)
