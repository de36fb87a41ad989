"""The native backend, which is None where it was not built, its plain twin, and inputs for them."""

import torch

from manymodal.backends.plain.backend import PlainBackend

try:
    from manymodal.backends.cpu import backend as native
except ImportError:
    native = None

twin = PlainBackend(torch.device("cpu"), torch.float32)
# As a share of the result's largest value. The twin runs in float32, and bfloat16 rounds at 2**-9.
_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-6, torch.int8: 2**-12}


def assert_close(actual, expected, dtype):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).abs().max() <= _TOLERANCE[dtype] * expected.abs().max()


def as_kept(format, instruction_set=None):
    """With VNNI, what would be the int8 format is blocks."""
    has_vnni = native and native.native.has_vnni(instruction_set or native.instruction_sets()[0])
    return "blocks" if format == "int8" and has_vnni else format


def noise(*shape):
    """Values that bfloat16 holds exactly."""
    return torch.randn(*shape).bfloat16().float()
