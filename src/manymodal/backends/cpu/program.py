"""A program that runs in one C++ call, or in two if it keeps only some rows for its end.

Around those it uses NumPy. PyTorch's operations are slower, and each would hand the GIL to the server's thread.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manymodal.backends.cache import KVCache, Window
from manymodal.backends.cpu.kernels import NO_NORM, NO_ROTATION, Kernels, NormSpec, RotationSpec, Rows, rows_of
from manymodal.backends.cpu.matrices import MixedMatrix, PackedMatrix, PackedStack
from manymodal.backends.cpu.memory import untouched
from manymodal.backends.cpu.packing import PANEL, SIDE, pad, round_up
from manymodal.backends.ops import MLP_INNER, Attention, DeltaNet, Matrix, MatrixStack, Norm, Program, Routing
from manymodal.backends.rope import Floats, Rope
from manymodal.backends.step import Step

_SLAB_ROWS = 512  # of an MLP at a time. A large picture's inner rows would take most of a gigabyte


def _row_addresses(spans: Sequence[tuple[int, Tensor]], rows: int, width: int) -> Tensor:
    """Where each row's embeddings are, with 0 for a row that has none."""
    addresses = np.zeros(rows, np.int64)
    for first, embeddings in spans:
        count, given_width = embeddings.shape
        if given_width < width:
            raise ValueError(f"media embeddings are {given_width} wide, and the program reads {width}")
        addresses[first : first + count] = embeddings.data_ptr() + np.arange(count) * given_width * embeddings.itemsize
    return torch.from_numpy(addresses)


class CpuProgram(Program):
    def __init__(self, kernels: Kernels, max_rows: int) -> None:
        self._kernels = kernels
        self._max_rows = max_rows
        self._body = self._program = kernels.new_program()
        self._kept: Floats | None = None  # the buffer whose logit rows go on to `_program`
        self._preludes: list[Callable[[Step], None]] = []  # they fill buffers from the step
        self._rotations: dict[Rope, RotationSpec] = {}
        self._windows: list[Window | None] = []
        self._buffers: dict[str, Tensor] = {}
        self._in_use: list[object] = []
        self._media_width = 0  # that `add_media` reads
        self._result = ""

    def _buffer(self, name: str, width: int, first_row: int = 0) -> Rows:
        if name not in self._buffers:
            # An odd number of cache lines a row spreads a column over all the cache's sets.
            stride = round_up(width, PANEL) + SIDE
            self._buffers[name] = untouched((self._max_rows, stride), torch.float32)[:, :width]
        buffer = self._buffers[name]
        if buffer.shape[1] != width:
            raise ValueError(f"buffer {name!r} is {buffer.shape[1]} wide, not {width}")
        return rows_of(buffer[first_row:], width)

    def _vector(self, values: Tensor | None, width: int) -> int:
        if values is None:
            return 0
        self._in_use.append(padded := pad(values.float().view(width), 0, SIDE).contiguous())
        return padded.data_ptr()

    def _norm(self, norm: Norm | None, width: int) -> NormSpec:
        if norm is None:
            return NO_NORM
        return self._vector(norm.weight, width), self._vector(norm.bias, width), norm.eps

    def _kept_alive(self, matrix: PackedMatrix | PackedStack) -> Any:
        assert matrix.kernels.dtype == self._kernels.dtype
        self._in_use.append(matrix)
        return matrix.linear if isinstance(matrix, PackedMatrix) else matrix.spec

    def _rotation(self, rope: Rope) -> RotationSpec:
        if rope not in self._rotations:
            pairs = len(rope.frequencies)
            cos, sin, scale = (untouched((self._max_rows, *width), torch.float32) for width in ([pairs], [pairs], []))
            arrays = cos.numpy(), sin.numpy(), scale.numpy()

            def fill(step: Step) -> None:
                for array, values in zip(arrays, rope.on_host(step), strict=False):
                    array[: len(values)] = values

            self._preludes.append(fill)
            self._rotations[rope] = cos.data_ptr(), sin.data_ptr(), pairs, scale.data_ptr() if rope.logn_length else 0
        return self._rotations[rope]

    def embed(self, target: str, table: Matrix, scale: float = 1.0) -> None:
        assert isinstance(table, PackedMatrix) and not self._result, "it must come first"
        rows, buffer = self._buffer(target, table.inputs), self._buffers[target]
        array = buffer.numpy()

        def fill(step: Step) -> None:
            table.look_up_into(tokens := step.tokens.tolist(), rows)
            if scale != 1:
                array[: len(tokens)] *= scale
            for first, embeddings, _ in step.media:
                buffer[first : first + len(embeddings)] = embeddings[:, : table.inputs]

        self._preludes.append(fill)
        self._result = target

    def linear(
        self, source: str, target: str, matrix: Matrix, *, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        self._linear(source, target, matrix, norm, accumulate, range(self._max_rows))

    def mlp(
        self, source: str, target: str, up: Matrix, down: Matrix, *, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        for first in range(0, self._max_rows, _SLAB_ROWS):
            slab = range(first, first + _SLAB_ROWS)
            self._linear(source, MLP_INNER, up, norm, False, slab, source_row=first)
            self._linear(MLP_INNER, target, down, None, accumulate, slab, target_row=first)

    def _linear(
        self, source: str, target: str, matrix: Matrix, norm: Norm | None, accumulate: bool,
        batch_rows: range, *, source_row: int = 0, target_row: int = 0,
    ) -> None:  # fmt: skip
        assert isinstance(matrix, PackedMatrix | MixedMatrix)
        parts = matrix.parts if isinstance(matrix, MixedMatrix) else [matrix]
        inputs, groups = parts[0].inputs, parts[0].groups
        assert norm is None or groups == 1
        rows, norm_spec = self._buffer(source, groups * inputs, source_row), self._norm(norm, inputs)
        address, stride = self._buffer(target, groups * sum(part.outputs for part in parts), target_row)
        assert len(parts) == 1 or address != rows[0]
        for part in parts:
            self._program.add_linear(
                rows, (address, stride), self._kept_alive(part), norm_spec, accumulate, batch_rows[0], len(batch_rows)
            )
            address += part.outputs * torch.float32.itemsize
        self._result = target

    def columns(self, source: str, target: str, start: int, stop: int) -> None:
        self._buffers[target], self._result = self._buffers[source][:, start:stop], target

    def add_normed(self, source: str, target: str, norm: Norm) -> None:
        width = len(norm.weight)
        self._program.add_normed(
            self._buffer(source, width), self._buffer(target, width), width, self._norm(norm, width)
        )
        self._result = target

    def attention(self, source: str, target: str, spec: Attention, cache: KVCache, *, keys: str | None = None) -> None:
        heads, width = spec.heads, spec.heads.query * spec.heads.size
        queries = address, stride = self._buffer(source, width if keys else heads.qkv_width)
        new_keys = self._buffer(keys, heads.kv_width) if keys else (address + width * torch.float32.itemsize, stride)
        key_norm = self._norm(spec.key_norm, len(spec.key_norm.weight)) if spec.key_norm else NO_NORM
        if spec.window not in self._windows:
            self._windows.append(spec.window)
        self._in_use.append(cache)
        self._kernels.add_attention(
            self._program,
            (queries, new_keys, self._buffer(target, width)),
            spec,
            cache,
            sinks=self._vector(spec.sinks, heads.query),
            table=self._windows.index(spec.window),
            norms=(self._norm(spec.query_norm, heads.size), key_norm),
            rotation=self._rotation(spec.rope) if spec.rope else NO_ROTATION,
        )
        self._result = target

    def experts(
        self, hidden: str, logits: str, routing: Routing, up: MatrixStack, down: MatrixStack, norm: Norm
    ) -> None:
        assert isinstance(up, PackedStack) and isinstance(down, PackedStack)
        assert (up.inputs, up.outputs) == (down.outputs, down.inputs)
        assert len(up.matrices) == len(down.matrices) == routing.experts + routing.shared
        assert routing.chosen <= routing.experts and routing.experts % routing.groups == 0
        counts = (routing.experts, routing.chosen, routing.shared, routing.groups, routing.chosen_groups)
        rules = (routing.sigmoid, routing.normalise, routing.gated_shared, routing.scale)
        self._program.add_experts(
            self._buffer(hidden, up.inputs),
            self._buffer(logits, routing.experts + routing.gated_shared),
            self._kept_alive(up),
            self._kept_alive(down),
            self._norm(norm, up.inputs),
            (*counts, *rules, self._vector(routing.bias, routing.experts)),
        )
        self._result = hidden

    def add_media(self, target: str, part: int) -> None:
        width = self._buffers[target].shape[1]
        self._program.add_media(self._buffer(target, width), width, part)
        self._media_width, self._result = max(self._media_width, (part + 1) * width), target

    def sigmoid_gate(self, source: str, target: str) -> None:
        width = self._buffers[target].shape[1]
        self._program.add_sigmoid_gate(self._buffer(source, width), self._buffer(target, width), width)
        self._result = target

    def delta_net(self, source: str, gates: str, target: str, spec: DeltaNet, states: Tensor) -> None:
        shape = spec.shape
        assert shape.value_heads % shape.key_heads == 0 and spec.convolution.shape == (shape.qkv_width, shape.taps)
        self._in_use.append(states)
        self._program.add_delta_net(
            self._buffer(source, shape.qkv_width + shape.value_width),
            self._buffer(gates, 2 * shape.value_heads),
            self._buffer(target, shape.value_width),
            *(shape.key_heads, shape.value_heads, shape.key_size, shape.value_size, shape.taps),
            self._vector(spec.convolution.T.flatten(), shape.taps * shape.qkv_width),
            self._vector(spec.decay_rate, shape.value_heads),
            self._vector(spec.decay_bias, shape.value_heads),
            self._norm(spec.norm, shape.value_size),
            rows_of(states, shape.cache_spec.state_size),
            len(states),
        )
        self._result = target

    def keep_logit_rows(self, buffer: str) -> None:
        assert self._kept is None
        self._kept, self._program, self._result = self._buffers[buffer].numpy(), self._kernels.new_program(), buffer

    def run(self, inputs: Mapping[str, Tensor], step: Step | None = None) -> Tensor:
        rows, *others = sizes = {x.shape[0] for x in (*inputs.values(), *([step.tokens] if step else []))}
        if others or rows > self._max_rows:
            raise ValueError(f"{sizes} rows given to a program built for {self._max_rows}")
        for name, x in inputs.items():
            self._buffers[name][:rows] = x
        for fill in self._preludes:
            assert step, "this program needs a step"
            fill(step)
        adapters, media = step.row_adapters if step else None, None
        if step and step.media and self._media_width:
            spans = [(first, embeddings.to("cpu", torch.float32).contiguous()) for first, embeddings, _ in step.media]
            media = _row_addresses(spans, rows, self._media_width)
        self._kernels.run(self._body, rows, step, self._windows, adapters=adapters, media=media)
        if self._kept is not None:
            assert step, "this program needs a step"
            if rows := step.logit_rows.shape[0]:
                self._kept[:rows] = self._kept[kept := step.logit_rows.numpy()]
                adapters, media = (None if x is None else torch.from_numpy(x.numpy()[kept]) for x in (adapters, media))
                self._kernels.run(self._program, rows, adapters=adapters, media=media)
        return self._buffers[self._result][:rows]
