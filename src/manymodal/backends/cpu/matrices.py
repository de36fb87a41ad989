"""Packed matrices, and their products outside any program."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from manymodal.backends.cpu.block_packing import Blocks
from manymodal.backends.cpu.kernels import Kernels, Rows, native, rows_of
from manymodal.backends.cpu.packing import PackedWeights
from manymodal.backends.ops import LowRank, Matrix, MatrixStack


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _blocks_spec(blocks: Blocks) -> tuple[object, ...]:
    scale_type = native.FloatType[str(blocks.scale_type).removeprefix("torch.")]
    return (*blocks[:4], scale_type, *blocks[5:8], _address(blocks.levels), _address(blocks.input_order))


class PackedMatrix(Matrix):
    def __init__(self, kernels: Kernels, weights: PackedWeights) -> None:
        self.kernels, self.weights = kernels, weights
        self.inputs, self.outputs, self.groups = weights.inputs, weights.outputs, weights.groups
        addresses = weights.memory.data_ptr(), _address(weights.bias)
        shape = (self.inputs, self.outputs, weights.panels, self.groups, len(weights.memory) // self.groups)
        kind = native.Format[weights.format], native.Activation[weights.activation]
        self.spec = (*addresses, *shape, *kind, weights.blocks and _blocks_spec(weights.blocks))
        self._linear = native.Linear(self.spec)

    def apply(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32 or not x.is_contiguous():
            x = x.float().contiguous()
        *leading, width = x.shape
        assert width == self.inputs and self.groups == 1
        y, kernels = x.new_empty((*leading, self.outputs)), self.kernels
        if rows := math.prod(leading):
            kernels.scratch.program.multiply(self._linear, x.data_ptr(), y.data_ptr(), rows, kernels.threads)
        return y

    def lookup(self, ids: Tensor) -> Tensor:
        rows = torch.empty(len(ids), self.inputs, dtype=torch.float32)
        self.look_up_into(ids.tolist(), rows_of(rows, self.inputs))
        return rows

    def set_adapter(self, adapter: int, updates: Sequence[LowRank]) -> None:
        raise NotImplementedError

    def apply_adapted(self, x: Tensor, adapters: Tensor) -> Tensor:
        raise NotImplementedError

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
        raise NotImplementedError

    def apply_adapted(self, x: Tensor, adapters: Tensor) -> Tensor:
        raise NotImplementedError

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
