import pytest
import torch

from tests.support.kernels import native
from tests.support.outside import unavailable


@pytest.fixture(params=native.instruction_sets() if native else [None])
def instruction_set(request):
    if request.param is None:
        unavailable("the native kernels were not built")
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def backend(request, instruction_set):
    backend = native.CpuBackend(instruction_set, request.param)
    backend.kernels.threads = 2  # make test gives torch one
    return backend
