"""Sends a loaded module's commonest parts straight to our kernels.

A large product leaves nothing of Python or PyTorch in the processor's caches, so each call after one is slow.
"""

from typing import Any

import torch
from torch import Tensor

from manymodal.backends.ops import Backend, Matrix, Norm
from manymodal.layers.transformers_model.matrices import Handle, PackedOperand


def _shorten_linear(linear: Any, matrix: PackedOperand) -> None:
    bias = linear.bias
    linear.forward = matrix.apply if bias is None else lambda x: matrix.apply(x).add_(bias)


def _as_rms_norm(part: Any, backend: Backend) -> Norm | None:
    """Each model has a class of its own for it, and some add 1 to the weight, so it is told by what it does."""
    eps, weight = getattr(part, "variance_epsilon", None) or getattr(part, "eps", None), part.weight
    if not type(part).__name__.endswith("RMSNorm") or not isinstance(eps, float) or weight.ndim != 1:
        return None
    # Rows of all sizes, and with a mean, show up a norm that uses eps in another way or that centres.
    noise = torch.randn(1, 4, len(weight), generator=torch.Generator().manual_seed(0)) + 0.5
    x = (noise * torch.tensor([1e-4, 1e-2, 1.0, 1e2])[:, None]).to(weight.device)
    try:
        expected = part(x)
    except (TypeError, RuntimeError):  # it takes more arguments, or another shape
        return None
    norms = (Norm(gains.contiguous(), eps) for gains in (weight, 1 + weight))
    return next((n for n in norms if torch.allclose(backend.rms_norm(x, n), expected, rtol=1e-5, atol=1e-7)), None)


def _shorten_rms_norm(part: Any, norm: Norm, backend: Backend) -> None:
    own, width = part.forward, len(norm.weight)

    def forward(x: Tensor, *more: Any, **named: Any) -> Tensor:
        return own(x, *more, **named) if more or named or x.shape[-1] != width else backend.rms_norm(x, norm)

    part.forward = forward


def add_shortcuts(module: Any, backend: Backend) -> None:
    for part in module.modules():
        weight = getattr(part, "weight", None)
        if isinstance(weight, Handle):
            assert isinstance(weight.operand, PackedOperand)
            if type(part) is torch.nn.Linear and isinstance(weight.operand.packed, Matrix):
                _shorten_linear(part, weight.operand)
        elif isinstance(weight, Tensor) and not weight.is_meta and (norm := _as_rms_norm(part, backend)):
            _shorten_rms_norm(part, norm, backend)
