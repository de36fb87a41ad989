"""What every format of weight file provides."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int
    float_type: torch.dtype | None  # None for integers, and for floats of under 16 bits

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class WeightFile(Protocol):
    @property
    def tensors(self) -> Mapping[str, TensorInfo]: ...

    def read(self, name: str) -> Tensor:
        """The result may be a view of the file."""
