"""Rotary position angles. The kernels take angles row by row, so every position rule lives here alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from manymodal.backends.ops import Rotation

# The other types change their frequencies as a sequence grows, which would spoil cached keys.
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def plain_frequencies(base: float, channels: int) -> Tensor:
    return 1.0 / base ** (torch.arange(0, channels, 2).float() / channels)


def pairs_into_halves(rows: Tensor, dim: int) -> Tensor:
    """Reorders channels that turn with their neighbour into the two halves that the kernels pair."""
    return rows.unflatten(dim, (-1, 2)).transpose(dim, dim + 1).flatten(dim, dim + 1)


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor
    gain: float = 1.0
    axes: Tensor | None = None  # M-RoPE: whether each frequency follows time (0), row (1) or column (2)
    logn_length: int | None = None  # queries past this position grow with its logarithm

    @classmethod
    def from_config(cls, config: Any, channels: int, device: torch.device) -> "Rotary":
        rope = config.rope_parameters
        frequencies, gain = plain_frequencies(rope["rope_theta"], channels), 1.0
        if rope["rope_type"] != "default":
            frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        sections = rope.get("mrope_section")
        axes = torch.arange(3).repeat_interleave(torch.tensor(sections)).to(device) if sections else None
        return cls(frequencies.to(device), gain, axes)

    def at(self, positions: Tensor, ntk_alphas: Tensor | None = None) -> Rotation:
        """`positions` is [rows, 3]. Without M-RoPE only the first column counts."""
        frequencies = self.frequencies
        if ntk_alphas is not None:
            # Multiplying the base by alpha^(r / (r - 2)) slows the last frequency by alpha, and the first not at all.
            shares = torch.linspace(0, 1, len(frequencies), dtype=torch.float64)
            frequencies = frequencies / (ntk_alphas[:, None] ** shares).float().to(frequencies.device)
        angles = (positions[:, :1] if self.axes is None else positions[:, self.axes]) * frequencies
        cos, sin = angles.cos(), angles.sin()
        if self.gain != 1:
            cos, sin = cos * self.gain, sin * self.gain
        if self.logn_length is None:
            return Rotation(cos, sin)
        return Rotation(cos, sin, ((positions[:, 0] + 1).log() / math.log(self.logn_length)).clamp(min=1))
