"""Puts our matrices in place of a module's weights, leaving the module's own code as it is."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from manymodal.backends.ops import Matrix, MatrixStack


class RowAdapters(NamedTuple):
    """Each row's adapter id, as the layers and as the head get their rows."""

    layers: Tensor
    head: Tensor


_adapters: ContextVar[RowAdapters | None] = ContextVar("adapters", default=None)


@contextmanager
def using_adapters(adapters: RowAdapters | None) -> Iterator[None]:
    before = _adapters.set(adapters)
    try:
        yield
    finally:
        _adapters.reset(before)


def adapters_of_rows(rows: slice) -> AbstractContextManager[None]:
    """For a part of a layer that is given only those rows."""
    adapters = _adapters.get()
    return using_adapters(adapters and adapters._replace(layers=adapters.layers[rows]))


class Operand(Protocol):
    """What lies behind a weight."""

    def product(self, x: Tensor, transposed: bool, experts: Tensor | None) -> Tensor:
        """As `Matrix.apply`, or with `experts` as `MatrixStack.apply`. If `transposed`, it is [inputs, outputs]."""

    def lookup(self, ids: Tensor) -> Tensor: ...

    def tensor(self) -> Tensor:
        """For any other use."""


class PackedOperand:
    def __init__(self, packed: Matrix | MatrixStack, transposed: bool, is_head: bool = False) -> None:
        self.packed, self._transposed, self._is_head = packed, transposed, is_head

    def apply(self, x: Tensor) -> Tensor:
        assert isinstance(self.packed, Matrix)
        if (adapters := _adapters.get()) is None:
            return self.packed.apply(x)
        rows, ids = x.reshape(-1, x.shape[-1]), adapters.head if self._is_head else adapters.layers
        if len(rows) != len(ids):
            raise ValueError("this model regroups its rows, so an adapter cannot be applied to them")
        return self.packed.apply_adapted(rows, ids).unflatten(0, x.shape[:-1]) if len(ids) else self.packed.apply(x)

    def product(self, x: Tensor, transposed: bool, experts: Tensor | None) -> Tensor:
        assert transposed == self._transposed
        if isinstance(self.packed, Matrix):
            return self.apply(x)
        assert experts is not None
        return self.packed.apply(x, experts)

    def lookup(self, ids: Tensor) -> Tensor:
        assert isinstance(self.packed, Matrix)
        return self.packed.lookup(ids).to(ids.device)

    def tensor(self) -> Tensor:
        raise TypeError("the model used a weight in a way that it did not when it was loaded")


class Handle(Tensor):
    """Has a float32 weight's shape and no memory. Products and lookups go to its operand."""

    operand: Operand
    flipped: bool  # its last two dimensions, against the stored weight's
    expert: int | None

    @classmethod
    def of(cls, operand: Operand, shape: tuple[int, ...], device: torch.device) -> "Handle":
        handle = torch.zeros((), dtype=torch.float32, device=device).expand(shape).as_subclass(cls)
        handle.operand, handle.flipped, handle.expert = operand, False, None
        return handle

    def applied_to(self, x: Tensor, on_the_right: bool) -> Tensor:
        """x @ self if `on_the_right`, and otherwise x @ self.T."""
        rows = x.reshape(-1, x.shape[-1])
        experts = None if self.expert is None else torch.full((len(rows), 1), self.expert, device=x.device)
        y = self.operand.product(rows, on_the_right != self.flipped, experts)
        return y.view(*x.shape[:-1], y.shape[-1])

    def _view(self, shape: tuple[int, ...], flipped: bool, expert: int | None) -> "Handle":
        view = Handle.of(self.operand, shape, self.device)
        view.flipped, view.expert = flipped, expert
        return view

    def _as_tensor(self) -> Tensor:
        tensor = self.operand.tensor() if self.expert is None else self.operand.tensor()[self.expert]
        return tensor.mT if self.flipped else tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIPTIONS:
                return func(*args, **kwargs or {})
            if name in _OPERATIONS and (result := _OPERATIONS[name](*args, **kwargs or {})) is not None:
                return result
            args, kwargs = tree_map_only(Handle, Handle._as_tensor, (args, kwargs or {}))
            return func(*args, **kwargs)


def _is_matrix(weight: object) -> bool:
    return isinstance(weight, Handle) and weight.ndim == 2


# Each of these gives None for arguments that it has no answer to.


def _linear(input: Tensor, weight: Handle, bias: Tensor | None = None) -> Tensor | None:
    if isinstance(input, Handle) or not _is_matrix(weight):
        return None
    y = weight.applied_to(input, False)
    return y if bias is None else y.add_(bias._as_tensor() if isinstance(bias, Handle) else bias)


def _matmul(x: Tensor, weight: Handle) -> Tensor | None:
    return weight.applied_to(x, True) if _is_matrix(weight) and not isinstance(x, Handle) else None


def _addmm(bias: Tensor, x: Tensor, weight: Handle, **scales: float) -> Tensor | None:
    y = None if scales or isinstance(bias, Handle) else _matmul(x, weight)
    return None if y is None else y.add_(bias)


def _bmm(x: Tensor, weight: Handle) -> Tensor | None:
    """Llama 4 sends every row to every expert, as zeros to those that it has not chosen."""
    if isinstance(x, Handle) or not isinstance(weight, Handle):
        return None
    experts, rows = x.any(-1).nonzero(as_tuple=True)
    y = x.new_zeros(*x.shape[:2], weight.shape[-1])
    y[experts, rows] = weight.operand.product(x[experts, rows], not weight.flipped, experts[:, None])
    return y


def _embedding(input: Tensor, weight: Handle, *options: Any, max_norm: Any = None, **others: Any) -> Tensor | None:
    if options or max_norm or weight.flipped or weight.expert is not None:
        return None
    return weight.operand.lookup(input.flatten()).view(*input.shape, -1)


def _transpose(weight: Handle) -> Tensor | None:
    return weight._view(tuple(weight.shape[::-1]), not weight.flipped, weight.expert) if _is_matrix(weight) else None


def _select(weight: Handle, index: object) -> Tensor | None:
    is_one_expert = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
    if not (isinstance(weight, Handle) and weight.ndim == 3 and is_one_expert):
        return None
    return weight._view(tuple(weight.shape[1:]), weight.flipped, int(index))  # type: ignore[call-overload]


def _cast(weight: Handle, *targets: object, **named: object) -> Tensor | None:
    changes_nothing = all(x in (torch.float32, weight.device) for x in (*targets, *named.values()))
    return weight if isinstance(weight, Handle) and changes_nothing else None


_DESCRIPTIONS = {"shape", "size", "ndim", "dim", "numel", "dtype", "device", "is_floating_point", "requires_grad"}
_OPERATIONS: dict[str, Callable[..., Tensor | None]] = {
    F.linear.__name__: _linear,
    F.embedding.__name__: _embedding,
    "addmm": _addmm,
    "bmm": _bmm,
    "__getitem__": _select,
    **dict.fromkeys(("matmul", "__matmul__", "mm"), _matmul),
    **dict.fromkeys(("T", "t"), _transpose),
    **dict.fromkeys(("to", "type", "float", "contiguous"), _cast),
}
