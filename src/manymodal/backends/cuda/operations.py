"""A program's operations. Each launches its kernels, and can list itself in the plain program that it must match."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from manymodal.backends.cache import CacheSpec, KVCache
from manymodal.backends.cuda.buffers import Buffers
from manymodal.backends.cuda.kernels.activation import sigmoid_gated
from manymodal.backends.cuda.kernels.attention import Operands, Pages, attend_decode, attend_prefill, merge_splits
from manymodal.backends.cuda.kernels.cache_write import write_cache
from manymodal.backends.cuda.kernels.delta_net import delta_net
from manymodal.backends.cuda.kernels.norm import Branch
from manymodal.backends.cuda.kernels.routing import assign, route
from manymodal.backends.cuda.matrices import CudaMatrix, FusedStack
from manymodal.backends.cuda.row_tables import AdapterTiles
from manymodal.backends.cuda.step import DeviceStep
from manymodal.backends.ops import Attention, DeltaNet, Norm, Program, Routing
from manymodal.backends.plain.experts import mix_experts
from manymodal.backends.plain.matrices import PlainStack
from manymodal.backends.rope import Rope
from manymodal.backends.step import MediaRows


@dataclass
class Run:
    buffers: Buffers
    step_on: Callable[[torch.device], DeviceStep]
    media: Sequence[MediaRows] = ()
    is_adapted: bool = False
    has_only_logit_rows: bool = False

    def adapters_on(self, device: torch.device) -> AdapterTiles | None:
        if not self.is_adapted:
            return None
        step = self.step_on(device)
        return step.logit_adapters if self.has_only_logit_rows else step.adapters

    def put_media(self, rows: Tensor, part: int) -> None:
        for first, embeddings, _ in self.media:
            own = embeddings.split(rows.shape[1], dim=1)[part]
            rows[first : first + len(own)] = own.to(rows.device, non_blocking=True)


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
    table: CudaMatrix
    scale: float

    def launch(self, run: Run) -> None:
        rows = self.table.lookup(run.step_on(self.device).tokens)
        if self.scale != 1:
            rows *= self.scale
        run.put_media(rows, 0)
        run.buffers.write(self.target, rows)

    def add_to(self, program: Program) -> None:
        program.embed(self.target, self.table.plain, self.scale)


@dataclass(frozen=True)
class AddMedia(Operation):
    part: int

    def launch(self, run: Run) -> None:
        if run.media:
            added = torch.zeros_like(run.buffers.read(self.target, self.device))
            run.put_media(added, self.part)
            run.buffers.add(self.target, Branch(added[:, None]))

    def add_to(self, program: Program) -> None:
        program.add_media(self.target, self.part)

    def reads(self) -> Mapping[str, int]:
        return {self.target: 1}


@dataclass(frozen=True)
class Linear(Operation):
    source: str
    matrix: CudaMatrix
    norm: Norm | None
    accumulate: bool

    def launch(self, run: Run) -> None:
        x = run.buffers.operand(self.source, self.device, self.norm)
        parts = self.matrix.multiply(x, run.adapters_on(self.device))
        if self.accumulate:
            run.buffers.add(self.target, Branch(parts))
        else:
            run.buffers.write_parts(self.target, parts)

    def add_to(self, program: Program) -> None:
        program.linear(self.source, self.target, self.matrix.plain, norm=self.norm, accumulate=self.accumulate)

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
class SigmoidGate(Operation):
    source: str

    def launch(self, run: Run) -> None:
        x, gate = (run.buffers.read(name, self.device) for name in (self.target, self.source))
        run.buffers.write(self.target, sigmoid_gated(x, gate, run.buffers.dtype))

    def add_to(self, program: Program) -> None:
        program.sigmoid_gate(self.source, self.target)

    def reads(self) -> Mapping[str, int]:
        return dict.fromkeys((self.source, self.target), 1)


@dataclass(frozen=True)
class GatedDeltaNet(Operation):
    source: str
    gates: str
    spec: DeltaNet
    states: Tensor

    def launch(self, run: Run) -> None:
        source, gates = (run.buffers.read(name, self.device) for name in (self.source, self.gates))
        tables = run.step_on(self.device).states
        assert tables
        run.buffers.write(self.target, delta_net(source, gates, self.spec, self.states, tables, run.buffers.dtype))

    def add_to(self, program: Program) -> None:
        program.delta_net(self.source, self.gates, self.target, self.spec, self.states)

    def reads(self) -> Mapping[str, int]:
        shape = self.spec.shape
        return {self.source: shape.qkv_width + shape.value_width, self.gates: 2 * shape.value_heads}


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
        ahead = step.rows_seen_ahead if spec.bidirectional_media else None
        attend_prefill(operands, Pages(step.prefill_tiles, step.tables[spec.window], ahead=ahead), spec, out)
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
        run.has_only_logit_rows = True

    def add_to(self, program: Program) -> None:
        program.keep_logit_rows(self.target)

    def reads(self) -> Mapping[str, int]:
        return {self.target: 1}
