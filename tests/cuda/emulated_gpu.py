"""GPUs that compute on the CPU, with Triton's interpreter, so that the code for a real one runs as it is.

A tensor is on a GPU if its memory is marked so. Mixing devices raises, memory runs out, and a graph replays the calls
that it recorded, on the same memory and with none of the Python around them. Everything happens at once, in order.
"""

import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_batchedtensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

from manymodal.backends.cuda.kernels import common
from manymodal.layers.transformers_model.matrices import Handle
from tests.cuda.interpreter import note_address
from tests.cuda.stand_in import StandInGpu

_HOST = "host"
_READS = ("tolist", "item", "__int__", "__float__", "__bool__", "__index__", "nonzero", "bincount", "equal", "allclose")
_FORMS = ("_has_compatible_shallow_copy_type", "_parse_to", "expand_as", "view_as")  # they use no values of the second
_interpreting = threading.Lock()


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided]


def _storage(x):
    while is_batchedtensor(x):  # transformers makes some masks under vmap
        x = get_unwrapped(x)
    return x.untyped_storage()


def _place(x):
    with torch._C.DisableTorchFunction():
        return getattr(_storage(x), "gpu", _HOST)


def _is_device(x):
    return isinstance(x, torch.device) or (isinstance(x, str) and x.partition(":")[0] in ("cuda", "cpu", "meta"))


def _on_host(x):
    return "cpu" if _is_device(x) and str(x).startswith("cuda") else x


class EmulatedGpu(StandInGpu):
    def __init__(self, count, capacity):
        super().__init__((1, 99 << 10))
        self.count, self.capacity = count, capacity
        self.used, self.peak = Counter(), Counter()

    def functions(self):
        def index(device):
            return getattr(device, "index", device) or 0

        return super().functions() | {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "_lazy_init": lambda: None,
            "is_current_stream_capturing": lambda: bool(self.current.graph),
            "device_count": lambda: self.count,
            "get_device_name": lambda device: "an emulated GPU",
            "get_device_capability": lambda device: (9, 0),
            "empty_cache": lambda: None,
            "mem_get_info": lambda gpu: (self.capacity - self.used[index(gpu)], self.capacity),
            "memory_reserved": lambda gpu: self.used[index(gpu)],
            "max_memory_reserved": lambda gpu: self.peak[index(gpu)],
            "reset_peak_memory_stats": lambda gpu: self.peak.__setitem__(index(gpu), self.used[index(gpu)]),
        }

    def replay(self, graph):
        super().replay(graph)
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for call, recorded in graph.calls:
                for old, new in zip(_tensors(recorded), _tensors(call()), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def claim(self, x, gpu):
        if hasattr(storage := _storage(x), "gpu") or x.is_meta:
            return
        if self.used[gpu] + (size := storage.nbytes()) > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        storage.gpu = gpu
        self.used[gpu] += size
        self.peak[gpu] = max(self.peak[gpu], self.used[gpu])
        weakref.finalize(storage, self.used.subtract, {gpu: size})

    def _destination(self, name, args, kwargs):
        """Where the call says that its result goes, if it does."""
        for given in (kwargs.get("device"), *(args[1:2] if name == "to" else ())):
            if isinstance(given, Tensor):
                return _place(given)
            if _is_device(given):
                device = torch.device(given)
                return _HOST if device.type != "cuda" else self.current.gpu if device.index is None else device.index
        return {"cpu": _HOST, "cuda": self.current.gpu}.get(name)

    def call(self, function, args, kwargs):
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        kwargs.pop("pin_memory", None)
        tensors = _tensors((args, kwargs))
        places, destination = [_place(x) for x in tensors], self._destination(name, args, kwargs)
        if (set(places) | {destination}) <= {_HOST, None} or name in _FORMS:
            return function(*args, **kwargs)
        if name in ("device", "is_cuda", "is_cpu"):
            return {"device": torch.device("cuda", places[0]), "is_cuda": True, "is_cpu": False}[name]
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a CUDA tensor to numpy")
        if name == "data_ptr":
            note_address(args[0])
        if name in _READS:
            self.wait()
        args, kwargs = tree_map(_on_host, (args, kwargs))
        is_asynchronous = kwargs.get("non_blocking", False)
        if destination is not None:
            if name in ("to", "cpu", "cuda") and places[0] != destination:
                self.note_copy(is_asynchronous or _HOST not in (places[0], destination))
                function, kwargs = Tensor.to, kwargs | {"copy": True}
        else:
            is_indexing = name in ("__getitem__", "__setitem__", "copy_")
            sources = {place for x, place in zip(tensors, places, strict=True) if x.ndim or place != _HOST}
            destination = places[0] if is_indexing else next(iter(sources))
            if len(sources) > 1:
                if not is_indexing or (name == "__getitem__" and destination == _HOST):
                    raise RuntimeError(f"{name} expected all tensors to be on the same device, but found {sources}")
                self.note_copy(is_asynchronous)
        if kwargs.pop("out_dtype", None):
            function = lambda a, b: a.float() @ b.float()  # noqa: E731
        result = function(*args, **kwargs)
        if graph := self.current.graph:
            graph.calls.append((partial(function, *args, **kwargs), result))
        if destination != _HOST:
            for x in _tensors(result):
                self.claim(x, destination)
        return result


class _Emulating(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if Handle in types and torch._C._is_torch_function_enabled():
            with self:  # for the calls that it makes in its turn
                return Handle.__torch_function__(function, types, args, kwargs)
        return self._gpu.call(function, args, dict(kwargs or {}))


@contextmanager
def emulated_gpu(count=1, capacity=2 << 30):
    gpu, interpret = EmulatedGpu(count, capacity), InterpretedFunction.run

    def launch(kernel, arguments, grid, constants):
        with _interpreting, torch._C.DisableTorchFunction():
            interpret(kernel, *arguments, grid=grid, warmup=False, **constants)

    def run(kernel, *arguments, grid, warmup, **constants):
        gpu.check_kernel(arguments, grid)
        gpu.note(kernel.fn.__name__)
        if graph := gpu.current.graph:
            graph.calls.append((partial(launch, kernel, arguments, grid, constants), None))
        else:
            launch(kernel, arguments, grid, constants)

    with pytest.MonkeyPatch.context() as patch, _Emulating(gpu):
        gpu.install(patch, partial(_Emulating, gpu))
        patch.setattr(InterpretedFunction, "run", run)
        patch.setattr(common, "INTERPRETED", False)  # or the loader would insist on the CPU
        yield gpu
