"""A program's operations. Each launches its kernels, and can list itself in the plain program that it must match."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from manymodal.backends.cache import CacheSpec, KVCache
from manymodal.backends.cuda.buffers import Buffers
from manymodal.backends.cuda.kernels.attention import Operands, Pages, attend_decode, attend_prefill, merge_splits
from manymodal.backends.cuda.kernels.cache_write import write_cache
from manymodal.backends.cuda.kernels.norm import Branch
from manymodal.backends.cuda.kernels.routing import assign, route
from manymodal.backends.cuda.matrices import FusedStack, multiply, without_triton
from manymodal.backends.cuda.step import DeviceStep
from manymodal.backends.ops import Attention, Norm, Program, Routing
from manymodal.backends.plain.experts import mix_experts
from manymodal.backends.plain.matrices import PlainMatrix, PlainStack
from manymodal.backends.rope import Rope
from manymodal.backends.step import MediaRows


@dataclass
class Run:
    buffers: Buffers
    step_on: Callable[[torch.device], DeviceStep]
    media: Sequence[MediaRows] = ()


@dataclass(frozen=True)
class Operation(ABC):
    device: torch.device
    target: str

    @abstractmethod
    def launch(self, run: Run) -> None: ...

    @abstractmethod
    def add_to(self, program: Program) -> None: ...

    def reads(self) -> Mapping[str, int]:
        """The buffers that it needs, and their widths. If it adds to its target, that is one of them."""
        return {}


@dataclass(frozen=True)
class Embed(Operation):
    table: PlainMatrix
    scale: float

    def launch(self, run: Run) -> None:
        rows = self.table.lookup(run.step_on(self.device).tokens)
        if self.scale != 1:
            rows *= self.scale
        for first, embeddings, _ in run.media:
            rows[first : first + len(embeddings)] = embeddings.to(self.device, non_blocking=True)
        run.buffers.write(self.target, rows)

    def add_to(self, program: Program) -> None:
        program.embed(self.target, without_triton(self.table), self.scale)


@dataclass(frozen=True)
class Linear(Operation):
    source: str
    matrix: PlainMatrix
    norm: Norm | None
    accumulate: bool

    def launch(self, run: Run) -> None:
        parts = multiply(run.buffers.operand(self.source, self.device, self.norm), self.matrix)
        if self.accumulate:
            run.buffers.add(self.target, Branch(parts))
        else:
            run.buffers.write_parts(self.target, parts)

    def add_to(self, program: Program) -> None:
        program.linear(
            self.source, self.target, without_triton(self.matrix), norm=self.norm, accumulate=self.accumulate
        )

    def reads(self) -> Mapping[str, int]:
        outputs, inputs = self.matrix.weight.shape
        return {self.source: inputs} | ({self.target: outputs} if self.accumulate else {})


@dataclass(frozen=True)
class Columns(Operation):
    source: str
    start: int
    stop: int

    def launch(self, run: Run) -> None:
        run.buffers.write(self.target, run.buffers.read(self.source, self.device)[:, self.start : self.stop])

    def add_to(self, program: Program) -> None:
        program.columns(self.source, self.target, self.start, self.stop)

    def reads(self) -> Mapping[str, int]:
        return {self.source: self.stop}


@dataclass(frozen=True)
class AddNormed(Operation):
    source: str
    norm: Norm

    def launch(self, run: Run) -> None:
        run.buffers.add(self.target, Branch(run.buffers.parts(self.source, self.device), self.norm))

    def add_to(self, program: Program) -> None:
        program.add_normed(self.source, self.target, self.norm)

    def reads(self) -> Mapping[str, int]:
        return dict.fromkeys((self.source, self.target), len(self.norm.weight))


@dataclass(frozen=True)
class CachingOperation(Operation):
    cache: KVCache
    cache_spec: CacheSpec
    rope: Rope | None
    causal: bool


def attend(q: Tensor, kv: Tensor, spec: Attention, cache: KVCache, step: DeviceStep, dtype: torch.dtype) -> Tensor:
    rotation = step.rotations[spec.rope] if spec.rope else None
    queries = write_cache(q, kv, spec, cache, step.slots[spec.window], rotation, dtype)
    operands = Operands(queries, cache.keys, None if spec.heads.latent else cache.values, scales=cache.scales)
    out = torch.empty_like(queries)
    if len(step.decode_tiles):
        merge_splits(attend_decode(operands, Pages(step.decode_tiles, step.tables[spec.window]), spec), out)
    if len(step.prefill_tiles):
        attend_prefill(operands, Pages(step.prefill_tiles, step.tables[spec.window]), spec, out)
    return out.flatten(1)


@dataclass(frozen=True)
class Attend(CachingOperation):
    source: str
    keys: str | None
    spec: Attention

    def launch(self, run: Run) -> None:
        q, heads = run.buffers.read(self.source, self.device), self.spec.heads
        kv = run.buffers.read(self.keys, self.device) if self.keys else q[:, heads.query * heads.size :]
        mixed = attend(q, kv, self.spec, self.cache, run.step_on(self.device), run.buffers.dtype)
        run.buffers.write(self.target, mixed)

    def add_to(self, program: Program) -> None:
        program.attention(self.source, self.target, self.spec, self.cache, keys=self.keys)

    def reads(self) -> Mapping[str, int]:
        heads = self.spec.heads
        if self.keys:
            return {self.source: heads.query * heads.size, self.keys: heads.kv_width}
        return {self.source: heads.qkv_width}


@dataclass(frozen=True)
class Experts(Operation):
    logits: str
    routing: Routing
    up: PlainStack
    down: PlainStack
    norm: Norm

    def launch(self, run: Run) -> None:
        x, logits = run.buffers.operand(self.target, self.device, self.norm), run.buffers.read(self.logits, self.device)
        if isinstance(self.up, FusedStack) and isinstance(self.down, FusedStack):
            experts, weights = route(logits, self.routing)
            assignment = assign(experts, len(self.up.matrices))
            parts = self.down.multiply(self.up.multiply(x, assignment), assignment, weights)
        else:  # bitsandbytes multiplies them, one at a time
            parts = mix_experts(x.float(), logits.float(), self.routing, self.up, self.down)
        run.buffers.add(self.target, Branch(parts.view(len(x), -1, x.shape[1])))

    def add_to(self, program: Program) -> None:
        program.experts(self.target, self.logits, self.routing, self.up, self.down, self.norm)

    def reads(self) -> Mapping[str, int]:
        return {self.target: len(self.norm.weight), self.logits: self.routing.experts + self.routing.gated_shared}


@dataclass(frozen=True)
class KeepLogitRows(Operation):
    def launch(self, run: Run) -> None:
        x = run.buffers.read(self.target, self.device)
        run.buffers.write(self.target, x.index_select(0, run.step_on(self.device).logit_rows))

    def add_to(self, program: Program) -> None:
        program.keep_logit_rows(self.target)

    def reads(self) -> Mapping[str, int]:
        return {self.target: 1}
