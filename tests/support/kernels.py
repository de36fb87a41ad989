"""The native backend, which is None where it was not built, and inputs for it."""

import torch

try:
    from manymodal.backends.cpu import backend as native
except ImportError:
    native = None


def noise(*shape):
    """Values that bfloat16 holds exactly."""
    return torch.randn(*shape).bfloat16().float()
