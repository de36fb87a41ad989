"""The compiled module, and how tensors are described to it. Whoever passes an address keeps its tensor alive."""

import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from manymodal.backends.cache import CacheSpec, KVCache, Window
from manymodal.backends.cpu import _native  # type: ignore[attr-defined]
from manymodal.backends.cpu.memory import WeightArena
from manymodal.backends.cpu.packing import SIDE, round_up
from manymodal.backends.ops import Attention
from manymodal.backends.step import Step

native: Any = _native
Rows = tuple[int, int]  # an address, and the floats from one row to the next
NormSpec = tuple[int, int, float]
RotationSpec = tuple[int, int, int, int]

NO_NORM: NormSpec = (0, 0, 0.0)
NO_ROTATION: RotationSpec = (0, 0, 0, 0)
_NO_SEQUENCES = (0, 0, 0, 0, (), 0)


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def rows_of(x: Tensor, width: int) -> Rows:
    assert x.dtype == torch.float32 and x.shape[1] == width and (x.stride(1) == 1 or width == 1)
    return x.data_ptr(), x.stride(0)


def cache_shape(spec: CacheSpec, blocks: int, is_int8: bool) -> tuple[int, ...]:
    return (spec.kv_heads, blocks, (round_up(spec.head_size, SIDE) + is_int8 * torch.float32.itemsize) * SIDE)


class _Scratch(threading.local):
    def __init__(self, instruction_set: str, is_bfloat16: bool) -> None:
        self.program = native.Program(instruction_set, is_bfloat16)


class Kernels:
    """Those of one instruction set and dtype."""

    def __init__(self, instruction_set: str, dtype: torch.dtype) -> None:
        self.instruction_set, self.dtype = instruction_set, dtype
        self.is_bfloat16 = dtype == torch.bfloat16
        self.threads = torch.get_num_threads()
        # An operation that runs by itself takes its thread's one program, whose working memory is kept.
        self.scratch = _Scratch(instruction_set, self.is_bfloat16)
        self._adapter_arenas = WeakValueDictionary[int, WeightArena]()

    def arena_of(self, adapter: int) -> WeightArena:
        """Each adapter has its own, which is freed once no matrix holds it."""
        return self._adapter_arenas.setdefault(adapter, WeightArena())

    def new_program(self) -> Any:
        return native.Program(self.instruction_set, self.is_bfloat16)

    def empty_program(self) -> Any:
        self.scratch.program.clear()
        return self.scratch.program

    def run(
        self,
        program: Any,
        rows: int,
        step: Step | None = None,
        windows: Sequence[Window | None] = (),
        *,
        adapters: Tensor | None = None,
        media: Tensor | None = None,
    ) -> None:
        """`windows` are those of the program's attention, in the order of their table numbers.

        `adapters` has each row's id, and `media` the address of each row's embeddings, or 0.
        """
        by_row = address_of(adapters), address_of(media)
        if step is None:
            return program.run(rows, _NO_SEQUENCES, *by_row, self.threads)
        tables = [(step.block_tables[window].data_ptr(), step.block_tables[window].shape[1]) for window in windows]
        by_sequence = step.query_starts.data_ptr(), step.lengths.data_ptr(), step.states.data_ptr()
        seen_ahead = address_of(step.rows_seen_ahead) if step.media else 0
        return program.run(rows, (len(step.lengths), *by_sequence, tables, seen_ahead), *by_row, self.threads)

    def add_attention(
        self,
        program: Any,
        rows: tuple[Rows, Rows, Rows],
        spec: Attention,
        cache: KVCache,
        *,
        sinks: int,
        table: int = 0,
        norms: tuple[NormSpec, NormSpec] = (NO_NORM, NO_NORM),
        rotation: RotationSpec = NO_ROTATION,
    ) -> None:
        """`rows` are the queries, the new keys and values, and the target."""
        heads, blocks, is_int8 = spec.heads, cache.keys.shape[1], cache.keys.dtype == torch.int8
        assert cache.keys.shape == cache_shape(spec.cache_spec, blocks, is_int8)
        assert is_int8 or cache.keys.dtype == self.dtype
        normed = len(spec.key_norm.weight) if spec.key_norm else heads.size
        assert heads.query % heads.kv == 0 and normed <= heads.size
        program.add_attention(
            *rows,
            cache.keys.data_ptr(),
            0 if heads.latent else cache.values.data_ptr(),
            blocks,
            heads.query,
            heads.kv,
            heads.size,
            spec.scale,
            spec.causal,
            spec.bidirectional_media,
            *norms,
            heads.size - normed,
            *(spec.window or (0, False)),
            spec.soft_cap or 0.0,
            sinks,
            rotation,
            table,
            is_int8,
            spec.cache_spec.hadamard_size if is_int8 else 1,
        )
