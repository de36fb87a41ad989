"""Rotary position angles. The kernels take angles row by row, so a position rule lives here alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from manymodal.kernels.interface import Rotation

# The other types change their frequencies as a sequence grows, which would spoil cached keys.
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor
    gain: float = 1.0

    @classmethod
    def from_config(cls, config: Any, head_size: int, device: torch.device) -> "Rotary":
        rope = config.rope_parameters
        if rope["rope_type"] == "default":
            return cls((1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)).to(device))
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        return cls(frequencies.to(device), gain)

    def at(self, positions: Tensor) -> Rotation:
        angles = positions[:, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        return Rotation(cos, sin) if self.gain == 1 else Rotation(cos * self.gain, sin * self.gain)
