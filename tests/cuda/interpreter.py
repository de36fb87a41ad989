"""Makes Triton's interpreter several times as fast, and more like a GPU: it rounds as one does and checks bounds."""

import dataclasses
import functools
import weakref

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from manymodal.backends.cuda import graphs, packing
from manymodal.backends.cuda.kernels import attention, common, experts, packed_product, unpacking

_extents, _addressed = [], []


def _patch_the_language_once():
    """The interpreter would do it again for every call of a function, and list NumPy's types for every value."""
    for function in (tl.sum.fn, _patch_the_language_once):
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    np_dtype = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: np.dtype(np.uint64) if kind.scalar.is_ptr() else np_dtype(kind.scalar)
    tl.tensor.__index__ = lambda self: self.handle.data.item()  # Triton 3.6's fails with NumPy 2.4


def _round_to_nearest():
    cast = interpreter.InterpreterBuilder.cast_impl

    def cast_impl(builder, source, target):
        kinds = source.dtype.scalar, target.scalar
        if kinds == (tl.float32, tl.bfloat16):
            data = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        elif kinds == (tl.bfloat16, tl.float32):
            data = (source.data.astype(np.uint32) << 16).view(np.float32)
        else:
            return cast(builder, source, target)
        return interpreter.TensorHandle(data, target.scalar)

    interpreter.InterpreterBuilder.cast_impl = cast_impl


def _keep_masks_boolean():
    """A comparison of scalars keeps their type, and Triton 3.9 refuses a mask that is made from it."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed(builder, left, right, operation):
        result = binary_op(builder, left, right, operation)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    interpreter.InterpreterBuilder.binary_op = typed


def _extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + last * x.itemsize


def note_address(x):
    """A kernel may be handed it in a table, for as long as the tensor's memory lives."""
    _addressed.append(extent := _extent(x))
    weakref.finalize(x.untyped_storage(), _addressed.remove, extent)


def _check(pointers, mask):
    if (used := pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]).size:
        low, high = used.min(), used.max()
        assert any(first <= low and high <= last for first, last in _extents + _addressed), "an access is out of bounds"


def _check_addresses():
    builder, launch = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__
    load, store = builder.create_masked_load, builder.create_masked_store

    def checked_launch(executor, *arguments, **constants):
        _extents[:] = [_extent(x) for x in arguments if isinstance(x, torch.Tensor) and x.numel()]
        with np.errstate(all="ignore"):  # lanes that are masked off hold anything
            return launch(executor, *arguments, **constants)

    interpreter.GridExecutor.__call__ = checked_launch
    builder.create_masked_load = lambda self, at, mask, *rest: _check(at, mask) or load(self, at, mask, *rest)
    builder.create_masked_store = lambda self, at, x, mask, *rest: _check(at, mask) or store(self, at, x, mask, *rest)


def coarsen_tiles(patch):
    """The interpreter's cost is by the tile, so whole models get large ones, and few graphs."""

    def attention_tiling(key_channels, value_channels, itemsize, chip, decode, paged):
        return attention._Tiling(16, 256, 4, 1) if decode else attention._Tiling(128, 512, 4, 1)

    patch.setattr(graphs, "_BUCKETS", (4, 8, 16, 64))
    patch.setattr(common, "_TILE_ELEMENTS", 1 << 15)
    patch.setattr(experts, "_tiling", lambda rows, dtype: (16 if rows <= 16 else 128, 128, 128, 1))
    patch.setattr(attention, "_tiling", attention_tiling)


def coarsen_panels(patch):
    """Likewise for packed weights, whose padding then takes more memory than the budget counts."""
    patch.setattr(packing, "PANEL", 512)
    for kernels in (unpacking, packed_product):
        patch.setattr(kernels, "PANEL", tl.constexpr(512))


def set_up():
    _patch_the_language_once()
    _round_to_nearest()
    _keep_masks_boolean()
    _check_addresses()
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it reports nothing anyway
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
