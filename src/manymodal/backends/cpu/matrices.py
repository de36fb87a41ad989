"""Packed matrices, and their products outside any program."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from manymodal.backends.cpu.adapter_packing import check_fit, pack_adapter, within
from manymodal.backends.cpu.block_packing import Blocks
from manymodal.backends.cpu.kernels import Kernels, Rows, address_of, native, rows_of
from manymodal.backends.cpu.packing import PackedWeights
from manymodal.backends.ops import GATED, LowRank, Matrix, MatrixStack


def _blocks_spec(blocks: Blocks) -> tuple[object, ...]:
    scale_type = native.FloatType[str(blocks.scale_type).removeprefix("torch.")]
    return (*blocks[:4], scale_type, *blocks[5:8], address_of(blocks.levels), address_of(blocks.input_order))


class PackedMatrix(Matrix):
    def __init__(self, kernels: Kernels, weights: PackedWeights) -> None:
        self.kernels, self.weights = kernels, weights
        self.inputs, self.outputs, self.groups = weights.inputs, weights.outputs, weights.groups
        addresses = weights.memory.data_ptr(), address_of(weights.bias)
        shape = (self.inputs, self.outputs, weights.panels, self.groups, len(weights.memory) // self.groups)
        kind = native.Format[weights.format], native.Activation[weights.activation]
        self.spec = (*addresses, *shape, *kind, weights.blocks and _blocks_spec(weights.blocks))
        self._adapters = native.Adapters()
        self._factors: dict[int, object] = {}  # what `_adapters` points to
        self.linear = native.Linear(self.spec, self._adapters)

    def apply(self, x: Tensor) -> Tensor:
        return self._apply(x, None)

    def _apply(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        if x.dtype != torch.float32 or not x.is_contiguous():
            x = x.float().contiguous()
        *leading, width = x.shape
        assert width == self.inputs and self.groups == 1
        y, kernels = x.new_empty((*leading, self.outputs)), self.kernels
        if rows := math.prod(leading):
            ids = address_of(adapters)
            kernels.scratch.program.multiply(self.linear, x.data_ptr(), y.data_ptr(), rows, ids, kernels.threads)
        return y

    def lookup(self, ids: Tensor) -> Tensor:
        rows = torch.empty(len(ids), self.inputs, dtype=torch.float32)
        self.look_up_into(ids.tolist(), rows_of(rows, self.inputs))
        return rows

    def set_adapter(self, adapter: int, updates: Sequence[LowRank]) -> None:
        assert self.groups == 1
        check_fit(updates, self.inputs, self.outputs * (2 if self.weights.activation in GATED else 1))
        if not updates:
            self._adapters.set(adapter, 0, [])
            self._factors.pop(adapter, None)
            return
        arena = self.kernels.arena_of(adapter)
        down, packed = pack_adapter(updates, self.weights, self.kernels.dtype, arena.take)
        self._adapters.set(adapter, down.data_ptr(), [(up.data_ptr(), *place) for up, *place in packed])
        self._factors[adapter] = arena, down, packed

    def apply_adapted(self, x: Tensor, adapters: Tensor) -> Tensor:
        assert adapters.shape == x.shape[:-1]
        return self._apply(x, adapters.int().contiguous())

    def look_up_into(self, ids: list[int], rows: Rows) -> None:
        assert self.groups == 1 and self.weights.activation == "none"
        native.look_up(self.kernels.instruction_set, self.kernels.is_bfloat16, self.spec, ids, rows)


class MixedMatrix(Matrix):
    """A fused matrix whose parts differ in format. Each is multiplied by itself."""

    def __init__(self, parts: Sequence[PackedMatrix]) -> None:
        self.parts = parts

    def apply(self, x: Tensor) -> Tensor:
        return torch.cat([part.apply(x) for part in self.parts], dim=-1)

    def set_adapter(self, adapter: int, updates: Sequence[LowRank]) -> None:
        check_fit(updates, self.parts[0].inputs, sum(part.outputs for part in self.parts))
        start = 0
        for part in self.parts:
            part.set_adapter(adapter, list(within(updates, start, part.outputs)))
            start += part.outputs

    def apply_adapted(self, x: Tensor, adapters: Tensor) -> Tensor:
        return torch.cat([part.apply_adapted(x, adapters) for part in self.parts], dim=-1)

    def lookup(self, ids: Tensor) -> Tensor:
        raise NotImplementedError("an embedding is one tensor, so it has one format")


class PackedStack(MatrixStack):
    """Its matrices lie end to end, each in the format that holds it well."""

    def __init__(self, matrices: Sequence[PackedMatrix]) -> None:
        self.matrices = matrices
        ((self.kernels, self.inputs, self.outputs),) = {(m.kernels, m.inputs, m.outputs) for m in matrices}
        self.spec = native.MatrixStack([matrix.spec for matrix in matrices])

    def apply(self, x: Tensor, experts: Tensor) -> Tensor:
        x, experts = x.float().contiguous(), experts.int().contiguous()
        rows, chosen = experts.shape
        assert rows == x.shape[0]
        y = x.new_empty(rows * chosen, self.outputs)
        if y.shape[0]:
            program, source, target = self.kernels.empty_program(), rows_of(x, self.inputs), rows_of(y, self.outputs)
            program.add_routed_linear(source, target, self.spec, experts.data_ptr(), chosen)
            self.kernels.run(program, rows)
        return y
