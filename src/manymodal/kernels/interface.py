"""What a set of kernels offers. Models are written against this, once, for both implementations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

BLOCK_TOKENS = 16
NO_TOKEN = -1

# With "swiglu" the first half of a matrix's rows is the gate, and the output is half as wide.
Activation = Literal["none", "swiglu", "gelu_tanh"]


@dataclass(frozen=True)
class Norm:
    """LayerNorm if it has a bias, otherwise RMSNorm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    size: int

    @property
    def qkv_width(self) -> int:
        return (self.query + 2 * self.kv) * self.size


@dataclass(frozen=True)
class Attention:
    heads: Heads
    scale: float
    causal: bool = True
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, in a layout private to the kernels that made it."""

    keys: Tensor
    values: Tensor


class Segment(NamedTuple):
    """Consecutive rows of a batch that continue one sequence."""

    past: int
    rows: int
    blocks: Sequence[int]


class Rotation(NamedTuple):
    """Angles as [rows, pairs]. Channel i of a head turns with channel i + pairs; any others stay still."""

    cos: Tensor
    sin: Tensor


class Draw(NamedTuple):
    """How to pick one token. Filters apply in the order top-k, top-p, min-p, and keep ties."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


class Matrix(ABC):
    """A linear layer's weights, bias and activation, stored as its kernels want them."""

    @abstractmethod
    def lookup(self, ids: Tensor) -> Tensor:
        """Return rows of the weight in float32, so that a tied embedding needs no second copy."""


class Program(ABC):
    """Operations over named buffers of [rows, width], listed once and run for every batch."""

    @abstractmethod
    def linear(
        self, source: str, target: str, matrix: Matrix, *, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        """Set `target` to matrix(norm(source)), or add that to it."""

    @abstractmethod
    def attention(self, source: str, target: str, spec: Attention, cache: KVCache) -> None:
        """Norm and rotate the fused q, k and v in `source`, cache k and v, and attend over each sequence."""

    @abstractmethod
    def run(
        self, inputs: Mapping[str, Tensor], segments: Sequence[Segment] = (), rotation: Rotation | None = None
    ) -> Tensor:
        """Return the last operation's target in float32. The next run may overwrite it."""


class Kernels(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype

    @abstractmethod
    def matrix(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Matrix: ...

    @abstractmethod
    def kv_cache(self, heads: Heads, blocks: int) -> KVCache:
        """Reserve a cache. On a CPU its pages cost no memory until they are written."""

    @abstractmethod
    def program(self, max_rows: int) -> Program: ...

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """Pick a token for each row, or NO_TOKEN where the logits hold a NaN or have no finite maximum."""
