"""The CUDA backend. The plain one can use its weights and caches, and takes over if its self-check fails."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from manymodal.backends.cache import KVCache
from manymodal.backends.cuda import runtime, self_check
from manymodal.backends.cuda.kernels.penalties import ban_tokens, change_logits
from manymodal.backends.cuda.kernels.sampling import sample
from manymodal.backends.cuda.matrices import CudaMatrix, FusedStack, PackedMatrix, UnpackingMatrix
from manymodal.backends.cuda.operations import attend
from manymodal.backends.cuda.packing import Packed, stays_packed
from manymodal.backends.cuda.program import CudaProgram, FusedLatentAttention
from manymodal.backends.cuda.row_tables import AdapterTiles
from manymodal.backends.cuda.step import DeviceStep, Needs, PackedStep, adapter_tiles_on
from manymodal.backends.ops import (
    Activation,
    Attention,
    Draw,
    LatentAttention,
    LoweredLatentAttention,
    MatrixStack,
    Penalty,
    Program,
)
from manymodal.backends.plain.backend import PlainBackend
from manymodal.backends.plain.matrices import PlainMatrix, Product
from manymodal.backends.plain.norms import place_norm
from manymodal.backends.step import Step
from manymodal.core.errors import LoadError
from manymodal.core.sampling import TokenMask
from manymodal.weights.quantizer import Quantizer
from manymodal.weights.roles import Role, layer_of, role_of
from manymodal.weights.weight import Values, Weight

log = logging.getLogger(__name__)


def _reason(error: Exception) -> str:
    """A compiler's message ends with the cause, after the source."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


class CudaBackend(PlainBackend):
    name = "cuda"
    cheap_rows = 8
    is_asynchronous = True

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        layer_devices: Sequence[torch.device] = (),
        quantize: Callable[[Tensor], Product] | None = None,
        *,
        quantizer: Quantizer | None = None,
        required: bool = False,
    ) -> None:
        """`quantize` is bitsandbytes', and `quantizer` ours. If it is `required`, a failed check is an error."""
        super().__init__(device, dtype, layer_devices, quantize)
        self.uses_triton = True
        self._quantizer, self._required, self._graphs_failed = quantizer, required, False
        self._plain = PlainBackend(device, dtype, layer_devices)
        self._programs: WeakSet[CudaProgram] = WeakSet()
        # One of each kind that has kernels of its own, for the self-check.
        self._stacks: WeakValueDictionary[object, FusedStack] = WeakValueDictionary()
        self._packed: WeakValueDictionary[object, PackedMatrix] = WeakValueDictionary()
        self._adaptable: WeakValueDictionary[object, CudaMatrix] = WeakValueDictionary()
        self._last_sent: tuple[Step, object, DeviceStep] | None = None
        self._last_tiles: tuple[object, AdapterTiles] | None = None

    def _read(self, weight: Weight, role: Role) -> list[Values]:
        return (self._quantizer.quantized(weight, role) if self._quantizer else weight).read_by_format()

    def _matrix(self, weight: Weight, bias: Tensor | None, activation: Activation, role: Role) -> PlainMatrix:
        runs, gives_logits = self._read(weight, role), role in ("exact", "head")
        if not any(map(stays_packed, runs)):
            read = Weight.fuse([Weight.of(run, weight.source) for run in runs])
            matrix = CudaMatrix(super()._matrix(read, bias, activation, role), gives_logits, self)
        else:
            packed = Packed([runs], self._device_of(layer_of(weight.source)), self.dtype)
            bias = None if bias is None else self._placed(bias, weight)
            matrix = PackedMatrix(packed, bias, activation, gives_logits, self)
            self._packed[packed.layouts, matrix.weight.shape, bias is None, activation, gives_logits] = matrix
        if role == "layer":
            self._adaptable[type(matrix), activation] = matrix
        return matrix

    def stack(self, experts: Sequence[Weight], activation: Activation = "none") -> MatrixStack:
        if self.quantize:
            return super().stack(experts, activation)
        first, role, packed = experts[0], role_of(experts[0].source), None
        # A checkpoint may quantize only the routed experts, or only the shared ones, which come last.
        ends = {index: self._read(experts[index], role) for index in {0, len(experts) - 1}}
        if any(stays_packed(run) for runs in ends.values() for run in runs):
            runs = (ends.pop(index, []) or self._read(expert, role) for index, expert in enumerate(experts))
            packed = Packed(runs, self._device_of(layer_of(first.source)), self.dtype)
            matrices = [UnpackingMatrix(packed, index, None, activation) for index in range(len(experts))]
            stack = FusedStack(matrices, None, self, packed)
        else:
            stack = FusedStack(**vars(super().stack(experts, activation)), owner=self)
        self._stacks[packed and packed.layouts, len(experts), first.outputs, first.inputs] = stack
        return stack

    def latent_attention(self, spec: LatentAttention) -> LoweredLatentAttention:
        expand = self._placed(spec.expand.dequantize(), spec.expand).unflatten(0, (spec.shape.heads, -1))
        norm = place_norm(spec.latent_norm, expand.device)
        assert norm
        return FusedLatentAttention(replace(spec, latent_norm=norm, expand=Weight.of(expand.flatten(0, 1))), expand)

    def program(self, max_rows: int) -> CudaProgram:
        self._programs.add(program := CudaProgram(self))
        return program

    def plain_program(self) -> Program:
        return self._plain.program(0)

    def device_step(self, step: Step, needs: Needs, device: torch.device) -> DeviceStep:
        """Whisper and transformers' layers come here with one step many times."""
        last = self._last_sent
        if last is None or last[0] is not step or last[1] != (needs, device):
            self._last_sent = last = step, (needs, device), PackedStep(step, needs).on(device)
        return last[2]

    def adapter_tiles(self, adapters: Tensor, device: torch.device) -> AdapterTiles:
        """Transformers' layers come here with the same rows for every matrix."""
        last, key = self._last_tiles, (adapters.numpy().tobytes(), device)
        if last is None or last[0] != key:
            self._last_tiles = last = key, adapter_tiles_on(device, adapters.numpy())
        return last[1]

    def forget_adapted_graphs(self) -> None:
        for program in self._programs:
            program.forget_adapted_graphs()

    def attend(self, qkv: Tensor, spec: Attention, cache: KVCache, step: Step) -> Tensor:
        if not self.uses_triton:
            return self._plain.attend(qkv, spec, cache, step)
        device, heads = cache.keys.device, spec.heads
        if spec.sinks is not None:
            spec = replace(spec, sinks=spec.sinks.to(device, torch.float32).contiguous())
        with runtime.on_device(device):
            q = qkv.to(device).contiguous()
            kv = q[:, heads.query * heads.size :]
            on_device = self.device_step(step, Needs(tuple(step.block_tables)), device)
            return attend(q, kv, spec, cache, on_device, self.dtype).to(qkv)

    def penalise(self, logits: Tensor, penalties: Mapping[int, Penalty]) -> None:
        if not self.uses_triton:
            return super().penalise(logits, penalties)
        scales = [(row, p.seen, np.full(len(p.seen), p.repetition)) for row, p in penalties.items()]
        shifts = [(row, np.array([*p.shifts], int), np.array([*p.shifts.values()])) for row, p in penalties.items()]
        for changes in (scales, shifts):
            if any(len(tokens) for _, tokens, _ in changes):
                offsets = np.concatenate(
                    [row * logits.stride(0) + tokens for row, tokens, _ in changes], dtype=np.int32
                )
                amounts = np.concatenate([amounts for *_, amounts in changes], dtype=np.float32)
                entries = self.upload(torch.from_numpy(np.stack([offsets, amounts.view(np.int32)])))
                with runtime.on_device(self.device):
                    change_logits(logits, entries, scales=changes is scales)
        return None

    def ban(self, logits: Tensor, masks: Mapping[int, TokenMask]) -> None:
        if not (self.uses_triton and masks):
            return super().ban(logits, masks)
        words = np.zeros((len(masks), 1 + -(-logits.shape[1] // 32)), np.int32)
        for own, (row, mask) in zip(words, masks.items(), strict=True):
            bits = np.packbits(mask, bitorder="little")
            own[0], own[1:].view(np.uint8)[: len(bits)] = row, bits
        with runtime.on_device(self.device):
            return ban_tokens(logits, self.upload(torch.from_numpy(words)))

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        if not self.uses_triton:
            return super().sample(logits, draws)
        with runtime.on_device(self.device):
            return sample(logits, self.upload(torch.from_numpy(np.array(draws, np.float64))))

    def upload(self, values: Tensor) -> Tensor:
        return runtime.upload(values, self.device)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        return runtime.download(tensors, self.device)

    def running_steps(self) -> AbstractContextManager[Any]:
        return runtime.on_stream(self.device, "steps")

    def run_encoder(self, encode: Callable[[], Tensor]) -> Tensor:
        """The result waits on the host, since a full cache's pictures would take a further quarter of its size."""
        with runtime.on_stream(self.device, "encoders"):
            return self.download([encode().to(self.dtype)])()[0].clone()

    def self_check(
        self, vocabulary: int | None = None, attention: Sequence[Attention] = (), *, int8_cache: bool = False
    ) -> None:
        programs = list(self._programs)
        for spec in dict.fromkeys(attention):
            programs.append(CudaProgram(self))
            programs[-1].attention("qkv", "attended", spec, self.kv_cache(spec.cache_spec, 0, int8=int8_cache))
        try:
            for program in programs:
                self_check.check_program(program, self._plain)
            for matrix in self._packed.values():
                self_check.check_matrix(matrix, self.dtype)
            for adaptable in self._adaptable.values():
                self_check.check_adapters(adaptable.blank_copy(), self.dtype)
            for stack in self._stacks.values():
                self_check.check_stack(stack, self.dtype)
            if vocabulary:
                self_check.check_sampling(self, vocabulary)
        except Exception as error:
            self._give_up("The CUDA kernels failed their self-check", "the far slower plain PyTorch kernels", error)
            self.uses_triton = self.is_asynchronous = False
            self.name, self.cheap_rows = self.name.replace("cuda", "plain"), PlainBackend.cheap_rows

    def capture(self, program: Program, max_rows: int, context_length: int) -> bool:
        assert isinstance(program, CudaProgram)
        # A graph lives on one GPU, and bitsandbytes reads values back.
        if not self.uses_triton or self._graphs_failed or self.quantize or set(self.layer_devices) - {self.device}:
            return False
        try:
            with self.running_steps():
                program.capture(max_rows, context_length)
        except Exception as error:
            self._give_up("CUDA graphs failed their self-check", "no graphs, which slows decoding", error)
            self._graphs_failed = True
        return not self._graphs_failed

    def _give_up(self, what: str, instead: str, error: Exception) -> None:
        """Raises unless serving can go on."""
        if isinstance(error, torch.OutOfMemoryError):
            raise error
        if (gpu := runtime.lost_gpu()) is not None:
            advice = f"GPU {gpu} cannot be used again until a restart, which --kernels plain should survive."
            raise LoadError(f"{what} ({_reason(error)}). {advice}") from error
        if self._required:
            raise LoadError(f"{what} ({_reason(error)}), and --kernels cuda asks for them.") from error
        log.error("%s (%s). THIS MODEL IS SERVED WITH %s.", what, _reason(error), instead.upper(), exc_info=error)
