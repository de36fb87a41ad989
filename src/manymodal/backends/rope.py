"""RoPE's angles. The kernels take them row by row, so every position rule lives here alone."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from manymodal.backends.step import Step


class Rotation(NamedTuple):
    """Angles as [rows, pairs]. Channel i of a head rotates with channel i + pairs, and any others are left alone."""

    cos: Tensor
    sin: Tensor
    query_scale: Tensor | None = None  # [rows]


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotary table. Layers that are given the same one share its angles, which are worked out once a step."""

    frequencies: Tensor
    gain: float = 1.0
    axes: Tensor | None = None  # M-RoPE: whether each frequency follows time (0), row (1) or column (2)
    logn_length: int | None = None  # queries past this position grow with its logarithm

    def at(self, step: Step, device: torch.device) -> Rotation:
        frequencies, positions = self.frequencies, step.positions
        if step.rope_stretch is not None:
            # Multiplying the base by alpha^(r / (r - 2)) slows the last frequency by alpha, and the first not at all.
            shares = torch.linspace(0, 1, len(frequencies), dtype=torch.float64)
            frequencies = frequencies / (step.rope_stretch[:, None] ** shares).float()
        angles = (positions[:, :1] if self.axes is None else positions[:, self.axes]) * frequencies
        angles = angles.to(device, non_blocking=True)
        cos, sin = angles.cos(), angles.sin()
        if self.gain != 1:
            cos, sin = cos * self.gain, sin * self.gain
        if self.logn_length is None:
            return Rotation(cos, sin)
        scale = ((positions[:, 0] + 1).log() / math.log(self.logn_length)).clamp(min=1)
        return Rotation(cos, sin, scale.to(device, non_blocking=True))
