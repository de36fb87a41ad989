"""Norms in PyTorch, for the plain kernels and for the ends of encoders, which lie outside any program."""

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.ops import Norm


def apply_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if skipped := x.shape[-1] - len(norm.weight):
        return torch.cat([x[..., :skipped], apply_norm(x[..., skipped:], norm)], dim=-1)
    if norm.bias is None:
        return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    return F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)


def place_norm(norm: Norm | None, device: torch.device) -> Norm | None:
    if norm is None:
        return None
    bias = None if norm.bias is None else norm.bias.to(device, torch.float32)
    return Norm(norm.weight.to(device, torch.float32), norm.eps, bias)
