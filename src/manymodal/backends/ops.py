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
Activation = Literal["none", "swiglu", "gelu", "gelu_tanh", "quick_gelu"]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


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
    latent: bool = False  # the keys serve as the values too, so only they are cached

    @property
    def cached_width(self) -> int:
        return (1 if self.latent else 2) * self.kv * self.size

    @property
    def qkv_width(self) -> int:
        return self.query * self.size + self.cached_width


@dataclass(frozen=True)
class Attention:
    heads: Heads
    scale: float
    causal: bool = True
    query_norm: Norm | None = None
    key_norm: Norm | None = None  # if narrower than a head, it covers the last channels


@dataclass(frozen=True)
class Routing:
    """How a row's router logits choose its experts. Shared experts follow the others, and every row runs them."""

    experts: int
    chosen: int
    shared: int = 0
    groups: int = 1  # a group is rated by its best expert, or with a bias by its best two
    chosen_groups: int = 1
    sigmoid: bool = False  # otherwise softmax
    normalise: bool = False
    gated_shared: bool = False  # the sigmoid of one more logit weighs the shared experts
    scale: float = 1.0
    bias: Tensor | None = None  # sways the choice, but not the weights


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
    query_scale: Tensor | None = None  # [rows]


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
    def add_normed(self, source: str, target: str, norm: Norm) -> None:
        """Add norm(source) to `target`."""

    @abstractmethod
    def attention(self, source: str, target: str, spec: Attention, cache: KVCache, *, keys: str | None = None) -> None:
        """Norm and rotate q and k, cache k and v, and attend over each sequence.

        `source` holds q, k and v side by side, or q alone if a buffer is named for the others.
        """

    @abstractmethod
    def experts(
        self, hidden: str, logits: str, routing: Routing, up: Sequence[Matrix], down: Sequence[Matrix], norm: Norm
    ) -> None:
        """Add to `hidden` the weighted down(up(norm(hidden))) of each row's experts. No other expert is run."""

    @abstractmethod
    def run(
        self, inputs: Mapping[str, Tensor], segments: Sequence[Segment] = (), rotation: Rotation | None = None
    ) -> Tensor:
        """Return the last operation's target in float32. The next run may overwrite it."""


class Kernels(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype
    cheap_rows = 1  # a step with this many rows takes little longer than with one

    def for_layer(self, index: int) -> "Kernels":
        """Those for one of the decoder's layers, which may be quantized or on another device."""
        return self

    def for_head(self) -> "Kernels":
        """Those for the matrix that makes the logits."""
        return self

    def unquantized(self) -> "Kernels":
        return self

    @abstractmethod
    def matrix(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Matrix:
        """`weight` is [outputs, inputs], or [groups, outputs, inputs] to map each run of columns by itself."""

    @abstractmethod
    def kv_cache(self, heads: Heads, blocks: int) -> KVCache:
        """Reserve a cache. On a CPU its pages cost no memory until they are written."""

    @abstractmethod
    def program(self, max_rows: int) -> Program: ...

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """Pick a token for each row, or NO_TOKEN where the logits hold a NaN or have no finite maximum."""
