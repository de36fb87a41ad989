"""A program as a list of kernel launches, which a decoder's small steps replay from a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Protocol

import torch
from torch import Tensor

from manymodal.backends.cache import KVCache
from manymodal.backends.cuda import operations
from manymodal.backends.cuda.buffers import Buffers
from manymodal.backends.cuda.graphs import Graphs
from manymodal.backends.cuda.latent import AttendLatent
from manymodal.backends.cuda.matrices import CudaMatrix
from manymodal.backends.cuda.operations import CachingOperation, Operation, Run
from manymodal.backends.cuda.runtime import on_device
from manymodal.backends.cuda.step import DeviceStep, Needs
from manymodal.backends.ops import Attention, DeltaNet, LatentAttention, Matrix, MatrixStack, Norm, Program, Routing
from manymodal.backends.plain.delta_net import placed_on
from manymodal.backends.plain.matrices import PlainStack
from manymodal.backends.plain.norms import place_norm
from manymodal.backends.step import Step


class Owner(Protocol):
    """What a program needs of its backend."""

    device: torch.device
    dtype: torch.dtype
    uses_triton: bool

    def plain_program(self) -> Program: ...

    def device_step(self, step: Step, needs: Needs, device: torch.device) -> DeviceStep: ...


def _floats_on(device: torch.device, values: Tensor | None) -> Tensor | None:
    return None if values is None else values.to(device, torch.float32).contiguous()


def _launch(listed: Sequence[Operation], run: Run, result_on: torch.device) -> Tensor:
    for op in listed:
        with on_device(op.device):
            op.launch(run)
        if isinstance(op, operations.KeepLogitRows) and not len(run.step_on(op.device).logit_rows):
            break
    return run.buffers.read(op.target, result_on).float()


class CudaProgram(Program):
    def __init__(self, backend: Owner) -> None:
        self._backend = backend
        self._graphs: Graphs | None = None
        # Operations that are given one norm get one copy of it, by which they share its result.
        self._placed: Callable[[Norm | None, torch.device], Norm | None] = cache(place_norm)
        self.operations: list[Operation] = []

    @property
    def _device(self) -> torch.device:
        """That of the last operation, on whose result the next one works."""
        return self.operations[-1].device if self.operations else self._backend.device

    @property
    def caching_operations(self) -> list[CachingOperation]:
        return [op for op in self.operations if isinstance(op, CachingOperation)]

    @cached_property
    def needs(self) -> Needs:
        return Needs(
            tuple(dict.fromkeys(op.cache_spec.window for op in self.caching_operations)),
            tuple(dict.fromkeys(op.rope for op in self.caching_operations if op.rope)),
            any(isinstance(op, operations.GatedDeltaNet) for op in self.operations),
        )

    def _norm(self, norm: Norm, device: torch.device) -> Norm:
        placed = self._placed(norm, device)
        assert placed
        return placed

    def embed(self, target: str, table: Matrix, scale: float = 1.0) -> None:
        assert isinstance(table, CudaMatrix)
        self.operations.append(operations.Embed(table.weight.device, target, table, scale))

    def linear(
        self, source: str, target: str, matrix: Matrix, *, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        assert isinstance(matrix, CudaMatrix)
        device = matrix.weight.device
        self.operations.append(
            operations.Linear(device, target, source, matrix, self._placed(norm, device), accumulate)
        )

    def columns(self, source: str, target: str, start: int, stop: int) -> None:
        self.operations.append(operations.Columns(self._device, target, source, start, stop))

    def add_normed(self, source: str, target: str, norm: Norm) -> None:
        self.operations.append(operations.AddNormed(self._device, target, source, self._norm(norm, self._device)))

    def attention(self, source: str, target: str, spec: Attention, cache: KVCache, *, keys: str | None = None) -> None:
        device = cache.keys.device
        query_norm, key_norm = (self._placed(norm, device) for norm in (spec.query_norm, spec.key_norm))
        spec = replace(spec, query_norm=query_norm, key_norm=key_norm, sinks=_floats_on(device, spec.sinks))
        self.operations.append(
            operations.Attend(device, target, cache, spec.cache_spec, spec.rope, spec.causal, source, keys, spec)
        )

    def experts(
        self, hidden: str, logits: str, routing: Routing, up: MatrixStack, down: MatrixStack, norm: Norm
    ) -> None:
        assert isinstance(up, PlainStack) and isinstance(down, PlainStack)
        device = up.matrices[0].weight.device
        routing = replace(routing, bias=_floats_on(device, routing.bias))
        self.operations.append(operations.Experts(device, hidden, logits, routing, up, down, self._norm(norm, device)))

    def add_media(self, target: str, part: int) -> None:
        self.operations.append(operations.AddMedia(self._device, target, part))

    def sigmoid_gate(self, source: str, target: str) -> None:
        self.operations.append(operations.SigmoidGate(self._device, target, source))

    def delta_net(self, source: str, gates: str, target: str, spec: DeltaNet, states: Tensor) -> None:
        spec = placed_on(spec, states.device)
        self.operations.append(operations.GatedDeltaNet(states.device, target, source, gates, spec, states))

    def keep_logit_rows(self, buffer: str) -> None:
        self.operations.append(operations.KeepLogitRows(self._device, buffer))

    def capture(self, max_rows: int, context_length: int) -> None:
        # The graphs must not refer to the program, or their memory would outlive it until a garbage collection.
        listed, device, dtype = self.operations, self._backend.device, self._backend.dtype

        def forward(step: DeviceStep) -> Tensor:
            return _launch(listed, Run(Buffers({}, dtype), lambda _: step, is_adapted=bool(step.adapters)), device)

        self._graphs = Graphs(forward, device, dtype, self.needs, max_rows, context_length)

    def forget_adapted_graphs(self) -> None:
        if self._graphs:
            self._graphs.forget_adapted()

    def run(self, inputs: Mapping[str, Tensor], step: Step | None = None) -> Tensor:
        backend = self._backend
        if not backend.uses_triton:
            return self._plain.run(inputs, step)
        if self._graphs and step and self._graphs.take(step):
            return self._graphs.run(step)

        @cache
        def step_on(device: torch.device) -> DeviceStep:
            assert step, "this program needs a step"
            return backend.device_step(step, self.needs, device)

        placed = {name: x.to(backend.device).contiguous() for name, x in inputs.items()}
        media, is_adapted = (step.media, step.row_adapters is not None) if step else ((), False)
        return _launch(self.operations, Run(Buffers(placed, backend.dtype), step_on, media, is_adapted), backend.device)

    @cached_property
    def _plain(self) -> Program:
        program = self._backend.plain_program()
        for op in self.operations:
            op.add_to(program)
        return program


@dataclass(frozen=True)
class FusedLatentAttention:
    spec: LatentAttention
    expand: Tensor

    def add_to(self, program: Program, queries: str, latent: str, target: str, cache: KVCache) -> None:
        assert isinstance(program, CudaProgram)
        spec, device = self.spec, self.expand.device
        program.operations.append(
            AttendLatent(
                device, target, cache, spec.shape.cache_spec, spec.rope, True, queries, latent, spec, self.expand
            )
        )
