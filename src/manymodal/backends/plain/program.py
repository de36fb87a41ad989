"""A program as a list of PyTorch calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from manymodal.backends.cache import KVCache
from manymodal.backends.ops import Attention, DeltaNet, Matrix, MatrixStack, Norm, Program, Routing
from manymodal.backends.plain.delta_net import delta_net, placed_on
from manymodal.backends.plain.experts import mix_experts
from manymodal.backends.plain.matrices import PlainMatrix, PlainStack
from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.backends.step import Step

_ROWS_AT_ONCE = 4096


@dataclass
class _Run:
    buffers: dict[str, Tensor]
    given_step: Step | None
    adapters: Tensor | None  # of the rows that are still being run

    @property
    def step(self) -> Step:
        assert self.given_step, "this program needs a step"
        return self.given_step

    def read(self, name: str, device: torch.device) -> Tensor:
        self.buffers[name] = self.buffers[name].to(device)
        return self.buffers[name]


class PlainProgram(Program):
    def __init__(self, device: torch.device, attend: Callable[[Tensor, Attention, KVCache, Step], Tensor]) -> None:
        self._device, self._attend = device, attend
        self._ops: list[tuple[str, Callable[[_Run], Tensor]]] = []

    def embed(self, target: str, table: Matrix, scale: float = 1.0) -> None:
        def op(run: _Run) -> Tensor:
            rows = table.lookup(run.step.tokens) * scale
            for first, embeddings, _ in run.step.media:
                rows[first : first + len(embeddings)] = embeddings[:, : rows.shape[1]]
            return rows

        self._ops.append((target, op))

    def add_media(self, target: str, part: int) -> None:
        def op(run: _Run) -> Tensor:
            rows = run.buffers[target]
            for first, embeddings, _ in run.step.media:
                rows[first : first + len(embeddings)] += embeddings.split(rows.shape[1], dim=1)[part].to(rows)
            return rows

        self._ops.append((target, op))

    def linear(
        self, source: str, target: str, matrix: Matrix, *, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        assert isinstance(matrix, PlainMatrix)
        device = matrix.weight.device
        norm = place_norm(norm, device)

        def op(run: _Run) -> Tensor:
            x = run.read(source, device)

            def product(rows: slice) -> Tensor:
                normed = apply_norm(x[rows], norm)
                if run.adapters is None:
                    return matrix.apply(normed)
                return matrix.apply_adapted(normed, run.adapters[rows])

            y = product(slice(_ROWS_AT_ONCE))
            if len(x) > _ROWS_AT_ONCE:  # a large picture, whose intermediate results would take gigabytes
                first, y = y, y.new_empty(len(x), y.shape[1])
                y[:_ROWS_AT_ONCE] = first
                for start in range(_ROWS_AT_ONCE, len(x), _ROWS_AT_ONCE):
                    rows = slice(start, start + _ROWS_AT_ONCE)
                    y[rows] = product(rows)
            return run.read(target, device) + y if accumulate else y

        self._ops.append((target, op))

    def columns(self, source: str, target: str, start: int, stop: int) -> None:
        self._ops.append((target, lambda run: run.buffers[source][:, start:stop]))

    def add_normed(self, source: str, target: str, norm: Norm) -> None:
        placed = place_norm(norm, self._device)

        def op(run: _Run) -> Tensor:
            x = run.buffers[source]
            return run.read(target, x.device) + apply_norm(x, place_norm(placed, x.device))

        self._ops.append((target, op))

    def sigmoid_gate(self, source: str, target: str) -> None:
        self._ops.append((target, lambda run: run.buffers[target] * run.buffers[source].sigmoid()))

    def delta_net(self, source: str, gates: str, target: str, spec: DeltaNet, states: Tensor) -> None:
        spec = placed_on(spec, states.device)

        def op(run: _Run) -> Tensor:
            return delta_net(run.read(source, states.device), run.read(gates, states.device), spec, states, run.step)

        self._ops.append((target, op))

    def attention(self, source: str, target: str, spec: Attention, cache: KVCache, *, keys: str | None = None) -> None:
        query_norm, key_norm = (place_norm(norm, cache.keys.device) for norm in (spec.query_norm, spec.key_norm))
        spec = replace(spec, query_norm=query_norm, key_norm=key_norm)

        def op(run: _Run) -> Tensor:
            qkv = run.buffers[source]
            return self._attend(torch.cat([qkv, run.buffers[keys]], dim=1) if keys else qkv, spec, cache, run.step)

        self._ops.append((target, op))

    def experts(
        self, hidden: str, logits: str, routing: Routing, up: MatrixStack, down: MatrixStack, norm: Norm
    ) -> None:
        assert isinstance(up, PlainStack) and isinstance(down, PlainStack)
        device = up.matrices[0].weight.device
        placed = place_norm(norm, device)
        routing = replace(routing, bias=None if routing.bias is None else routing.bias.to(device))

        def op(run: _Run) -> Tensor:
            x = run.buffers[hidden]
            return x + mix_experts(apply_norm(x, placed), run.buffers[logits], routing, up, down)

        self._ops.append((hidden, op))

    def keep_logit_rows(self, buffer: str) -> None:
        def op(run: _Run) -> Tensor:
            x = run.buffers[buffer]
            if run.adapters is not None:
                run.adapters = run.adapters[run.step.logit_rows]
            return x[run.step.logit_rows.to(x.device, torch.long)]

        self._ops.append((buffer, op))

    def run(self, inputs: Mapping[str, Tensor], step: Step | None = None) -> Tensor:
        placed = {name: x.to(self._device, torch.float32) for name, x in inputs.items()}
        run = _Run(placed, step, step.row_adapters if step else None)
        for target, op in self._ops:
            run.buffers[target] = op(run)
            if not len(run.buffers[target]):  # no row needs logits
                return run.buffers[target]
        return run.read(self._ops[-1][0], self._device)
