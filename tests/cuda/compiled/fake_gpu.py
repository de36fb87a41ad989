"""A GPU that computes nothing. Its tensors are PyTorch's fake ones, and it notes what is launched and waited for."""

import ctypes
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import JITFunction

from tests.cuda.stand_in import StandInGpu

# Multiprocessors, and the shared memory that a block may have: an A100, an L4 and an H100.
CHIPS = {80: (108, 166_912), 89: (58, 101_376), 90: (132, 232_448)}
GPU = torch.device("cuda", 0)

_GUARD = """#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>)"""
_aten = torch.ops.aten
_ONLY_ALLOCATE = (_aten.empty, _aten.new_empty, _aten.empty_like, _aten.empty_strided, _aten._unsafe_view)


@cache
def _give_torch_a_cuda_guard():
    """Without one, a build for the CPU cannot even slice a fake CUDA tensor."""
    if torch.version.cuda is None:
        with tempfile.TemporaryDirectory() as folder:
            root, library = torch.__path__[0], f"{folder}/guard.so"
            flags = ["-std=c++20", "-shared", "-fPIC", "-xc++", "-", f"-I{root}/include", f"-L{root}/lib", "-lc10"]
            subprocess.run(["g++", *flags, "-o", library], input=_GUARD, text=True, check=True)
            ctypes.CDLL(library)


def _is_on_gpu(x):
    return isinstance(x, FakeTensor) or (isinstance(x, torch.device | str) and str(x).startswith("cuda"))


class _Faking(TorchFunctionMode):
    """Only what touches the GPU is faked, so the host's tensors keep their values."""

    def __init__(self, gpu, fakes):
        super().__init__()
        self._gpu, self._fakes = gpu, fakes

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, gpu = dict(kwargs or {}), self._gpu
        kwargs.pop("pin_memory", None)
        if not any(map(_is_on_gpu, tree_leaves((args, kwargs)))):
            return function(*args, **kwargs)
        if function is torch.Tensor.data_ptr:
            return 0
        if function is torch.Tensor.copy_ and not _is_on_gpu(args[0]):
            gpu.note_copy(kwargs.get("non_blocking"))
            return args[0].fill_(1)
        args = tree_map_only(torch.Tensor, lambda x: x if _is_on_gpu(x) else self._fakes.from_tensor(x), args)
        with self._fakes, _Noting(gpu):
            return function(*args, **kwargs)


class _Noting(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, kind = operator(*args, **kwargs or {}), operator.overloadpacket
        inputs, outputs = ([x for x in tree_leaves(side) if isinstance(x, torch.Tensor)] for side in (args, result))
        if kind in (_aten.mm, _aten.addmm, _aten.linear):  # which a fake tensor would let pass
            assert len({x.dtype for x in inputs}) == 1
        if len({x.device.type for x in (*inputs, *outputs)}) > 1:
            is_asynchronous = (kwargs or {}).get("non_blocking") or (kind is _aten.copy_ and args[2:] == (True,))
            self._gpu.note_copy(is_asynchronous)
        elif outputs and outputs[0].is_cuda and not operator.is_view and kind not in _ONLY_ALLOCATE:
            self._gpu.note(kind.__name__)
        return result


@contextmanager
def fake_gpu(architecture=90):
    _give_torch_a_cuda_guard()
    gpu = StandInGpu(CHIPS[architecture])
    mode = partial(_Faking, gpu, FakeTensorMode(allow_non_fake_inputs=True))

    def run(kernel, *arguments, grid, warmup, **constants):
        gpu.check_kernel(arguments, grid)
        gpu.note(kernel.fn.__name__, kernel, arguments, constants)

    with pytest.MonkeyPatch.context() as patch, mode():
        gpu.install(patch, mode)
        patch.setattr(JITFunction, "run", run)
        patch.setattr("manymodal.backends.cuda.graphs.check_agreement", lambda *given: None)  # it reads values
        yield gpu
