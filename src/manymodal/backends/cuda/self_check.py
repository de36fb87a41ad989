"""Holds the kernels to the plain ones on a loaded model's own shapes and weights.

Each operation is judged on the same inputs as its plain twin. A whole model's logits could not be: rounding grows from
layer to layer, and now and then picks another expert.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from manymodal.backends.cache import BLOCK_TOKENS, NO_STATE, KVCache, blocks_for
from manymodal.backends.cuda.agreement import Disagreement, check_agreement
from manymodal.backends.cuda.buffers import Buffers
from manymodal.backends.cuda.kernels.experts import FEW_ROWS
from manymodal.backends.cuda.matrices import MOST_PACKED_ROWS, CudaMatrix, FusedStack, PackedMatrix
from manymodal.backends.cuda.operations import (
    AddMedia,
    CachingOperation,
    Embed,
    GatedDeltaNet,
    KeepLogitRows,
    Operation,
    Run,
    SigmoidGate,
)
from manymodal.backends.cuda.program import CudaProgram
from manymodal.backends.cuda.runtime import on_device
from manymodal.backends.cuda.step import PackedStep
from manymodal.backends.ops import Backend, Draw, LowRank, Penalty
from manymodal.backends.plain.backend import PlainBackend
from manymodal.backends.plain.matrices import PlainStack
from manymodal.backends.step import MediaRows, Segment, Step, step_of

_LONG = FEW_ROWS + 7
_BLOCKS_EACH = blocks_for(_LONG + BLOCK_TOKENS)
_SLOTS = 2 * _BLOCKS_EACH * BLOCK_TOKENS
# Each step is two sequences' past tokens and rows, and the rows to which a graph would pad it. Between them they take
# every form of each kernel: prefill, decode beside prefill, and decode with many splits and with few.
_PREFILL = [(0, _LONG), (0, 3)], None
_LATER_STEPS = ([(_LONG, 2), (3, 17)], None), ([(_LONG + 2, 1)], 1), ([(_LONG + 3, 3), (20, 2)], 40)
_STATES = 4  # each step reads one pair of them, and writes the other


def _noise(rows: int, width: int, device: torch.device) -> Tensor:
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0)).to(device)


def _step(number: int, extents: Sequence[tuple[int, int]], program: CudaProgram) -> Step:
    """The first has a picture, whose rows see each other and lie in two tiles."""
    segments, read, written = [], number % 2 * 2, (number + 1) % 2 * 2
    for index, (past, rows) in enumerate(extents):
        tables = {window: range(index, 2 * _BLOCKS_EACH, 2)[::-1] for window in program.needs.windows}
        segments.append(Segment(past, rows, tables, states=(read + index if past else NO_STATE, written + index)))
    vocabulary, width = next((op.table.weight.shape for op in program.operations if isinstance(op, Embed)), (1, 1))
    parts = 1 + max((op.part for op in program.operations if isinstance(op, AddMedia)), default=0)
    media = [] if number else [MediaRows(_LONG - 20, _noise(17, width * parts, torch.device("cpu")), True)]
    rows = sum(segment.rows for segment in segments)
    tokens = np.random.default_rng(rows).integers(vocabulary, size=rows)
    return step_of(segments, tokens=tokens, logit_rows=range(rows), media=media)


def _on_scratch_caches(operations: Sequence[Operation]) -> Iterator[Operation]:
    for op in operations:
        if isinstance(op, CachingOperation):
            keys, scales = op.cache.keys.new_zeros(_SLOTS, *op.cache.keys.shape[1:]), op.cache.scales
            scales = None if scales is None else scales.new_zeros(len(scales), _SLOTS, *scales.shape[2:])
            op = replace(op, cache=KVCache(keys, keys if op.cache_spec.latent else torch.zeros_like(keys), scales))
        elif isinstance(op, GatedDeltaNet):
            op = replace(op, states=op.states.new_zeros(_STATES, op.states.shape[1]))
        yield op


def _precision(op: Operation, dtype: torch.dtype) -> torch.dtype:
    """On either side, a key or a value that lies between two int8 codes may take either."""
    has_codes = isinstance(op, CachingOperation) and op.cache.scales is not None
    return torch.float16 if has_codes and dtype == torch.float32 else dtype


def check_program(program: CudaProgram, plain: PlainBackend) -> None:
    operations = list(_on_scratch_caches(program.operations))
    continues = program.needs.states or any(op.causal for op in program.caching_operations)
    for number, (extents, padded_rows) in enumerate((_PREFILL, *(_LATER_STEPS if continues else ()))):
        step = _step(number, extents, program)
        rows = len(step.tokens)
        run = Run(Buffers({}, plain.dtype), cache(PackedStep(step, program.needs, padded_rows).on), step.media)
        for op in operations:
            for name, width in op.reads().items():
                if name not in run.buffers:
                    run.buffers.write(name, _noise(padded_rows or rows, width, op.device))
            _check_operation(op, run, step, plain)


def _check_operation(op: Operation, run: Run, step: Step, plain: PlainBackend) -> None:
    rows, twin_op = len(step.tokens), replace(op, states=op.states.clone()) if isinstance(op, GatedDeltaNet) else op
    inputs = {name: run.buffers.peek(name)[:rows] for name in op.reads()}
    with on_device(op.device):
        op.launch(run)
    twin_op.add_to(twin := replace(plain, device=op.device).program(rows))
    found, expected = run.buffers.peek(op.target)[:rows], twin.run({k: x.clone() for k, x in inputs.items()}, step)
    what = f"{type(op).__name__} into '{op.target}', in a step of {rows} rows,"
    base = None if isinstance(op, KeepLogitRows | SigmoidGate) else inputs.get(op.target)
    check_agreement(what, found, expected, _precision(op, plain.dtype), base)
    if isinstance(op, GatedDeltaNet) and isinstance(twin_op, GatedDeltaNet):
        # The convolution's inputs are judged apart, since their size would hide a fault in the memory.
        recent_inputs = [(op.spec.shape.taps - 1) * op.spec.shape.qkv_width]
        for ours, theirs in zip(*(each.states.tensor_split(recent_inputs, 1) for each in (op, twin_op)), strict=True):
            check_agreement(f"the state after {what}", ours, theirs, plain.dtype)


def check_matrix(matrix: PackedMatrix, dtype: torch.dtype) -> None:
    """Each form of its product, and as transformers' layers and the ends of encoders use it, outside any program."""
    weight, plain = matrix.weight, matrix.plain
    for rows in (3, 19) if matrix.gives_logits else (3, 19, MOST_PACKED_ROWS + 1):
        x = _noise(rows, weight.shape[1], weight.device)
        check_agreement(f"a quantized product of {rows} rows", matrix.apply(x), plain.apply(x), dtype)
    if matrix.gives_logits and len(matrix.packed.pieces[0]) == 1:
        ids = torch.tensor([len(weight) - 1, 0, len(weight) // 2])
        check_agreement("a quantized lookup", matrix.lookup(ids), plain.lookup(ids), dtype)


def check_adapters(matrix: CudaMatrix, dtype: torch.dtype) -> None:
    """Gives it two that differ in rank and in their outputs, and mixes their rows with the base's."""
    (outputs, inputs), host = matrix.weight.shape, torch.device("cpu")
    for adapter, (rank, firsts) in enumerate([(20, [0]), (3, [0, outputs // 2])], 1):
        down, up = _noise(rank, inputs, host) / inputs**0.5, _noise(outputs // len(firsts), rank, host) / rank**0.5
        matrix.set_adapter(adapter, [LowRank(first, down, up) for first in firsts])
    adapters = torch.tensor([2, 0] + [1] * 17 + [2], dtype=torch.int32)
    x = _noise(len(adapters), inputs, matrix.weight.device)
    found, expected = (each.apply_adapted(x, adapters) for each in (matrix, matrix.plain))
    check_agreement("a product with adapters", found, expected, dtype)


def check_stack(stack: FusedStack, dtype: torch.dtype) -> None:
    weight = stack.matrices[0].weight
    for rows in (1, 3, _LONG):
        x = _noise(rows, weight.shape[1], weight.device)
        experts = _noise(rows, len(stack.matrices), weight.device).argsort()[:, :2]
        check_agreement("the experts' product", stack.apply(x, experts), PlainStack.apply(stack, x, experts), dtype)


def check_sampling(backend: Backend, vocabulary: int) -> None:
    """Each draw aims at the middle of a likely token, where rounding cannot change it."""
    plain, likely = PlainBackend(torch.device("cpu"), torch.float32), np.linspace(0, vocabulary - 1, 6, dtype=np.int32)
    draws = [Draw(0, 0, 1, 0, 0), Draw(1, 0, 1, 0, 0.5), Draw(1, 3, 0.9, 0, 0.1), Draw(0.5, 0, 0.7, 0.1, 0.95)]
    logits = _noise(len(draws), vocabulary, plain.device) - 30
    logits[:, likely] = torch.tensor([0.5, 1.5, 1.0, 2.0, 3.0, -0.5])
    penalties = {1: Penalty(2.0, likely[3:], {int(likely[0]): 1.0})}
    masks = dict.fromkeys((0, 2), np.arange(vocabulary) == likely[4])
    results = []
    for each in (backend, plain):
        changed = logits.to(each.device, copy=True)
        each.penalise(changed, penalties)
        each.ban(changed, masks)
        results.append((each.sample(changed, draws).tolist(), changed.cpu()))
    (tokens, changed), (expected_tokens, expected) = results
    if tokens != expected_tokens or not changed.allclose(expected):
        raise Disagreement(f"sampling gives {tokens}, not {expected_tokens}, or changes the logits wrongly")
