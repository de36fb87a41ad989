"""What a backend offers. Models are written against this, once, for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manymodal.backends.cache import CacheSpec, KVCache, Window
from manymodal.backends.rope import Rope
from manymodal.backends.step import Step
from manymodal.core.sampling import TokenMask
from manymodal.weights.roles import Role
from manymodal.weights.weight import Weight

NO_TOKEN = -1
MLP_INNER = "expanded"

Activation = Literal["none", "swiglu", "geglu", "geglu_erf", "gelu", "gelu_tanh", "quick_gelu"]
# The first half of such a matrix's rows is the gate, and the output is half as wide. Plain "geglu" has the tanh form.
GATED: tuple[Activation, ...] = ("swiglu", "geglu", "geglu_erf")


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
    latent: bool = False  # the keys serve as the values too

    @property
    def kv_width(self) -> int:
        return CacheSpec(self.kv, self.size, latent=self.latent).values_per_token

    @property
    def qkv_width(self) -> int:
        return self.query * self.size + self.kv_width


@dataclass(frozen=True)
class Attention:
    heads: Heads
    scale: float
    causal: bool = True
    query_norm: Norm | None = None
    key_norm: Norm | None = None  # if narrower than a head, it covers the last channels
    rope: Rope | None = None
    window: Window | None = None  # if it is not causal, a token sees as far ahead as behind
    soft_cap: float | None = None  # a scaled score x becomes cap * tanh(x / cap)
    sinks: Tensor | None = None  # for each query head, a score that takes part in the softmax but has no value
    bidirectional_media: bool = False  # it honours `Step.rows_seen_ahead`; a window still limits the view back

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(self.heads.kv, self.heads.size, self.window, self.heads.latent)


@dataclass(frozen=True)
class LatentShape:
    """Of MLA, whose heads all attend over one cached row of [RoPE key, latent]."""

    heads: int
    rope_size: int
    nope_size: int
    value_size: int
    rank: int

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(1, self.rope_size + self.rank, latent=True)


@dataclass(frozen=True)
class LatentAttention:
    shape: LatentShape
    scale: float
    rope: Rope
    latent_norm: Norm
    expand: Weight  # from the latent to each head's [NoPE key, value]


@dataclass(frozen=True)
class DeltaShape:
    """Of a gated delta net. Each key head serves as many consecutive value heads."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_width

    @property
    def cache_spec(self) -> CacheSpec:
        """The convolution's last inputs, [taps - 1, qkv], and then [value heads, key size, value size].

        The native kernels keep each head's values in an order of their own.
        """
        return CacheSpec(state_size=(self.taps - 1) * self.qkv_width + self.key_size * self.value_width)


@dataclass(frozen=True)
class DeltaNet:
    shape: DeltaShape
    convolution: Tensor  # [qkv, taps], whose last tap is for the present token
    decay_rate: Tensor  # [value heads]: a token keeps exp(-rate * softplus(a + bias)) of the state
    decay_bias: Tensor
    norm: Norm  # RMSNorm of each value head, before the gate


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


class Draw(NamedTuple):
    """How to pick one token. Filters apply in the order top-k, top-p, min-p, and keep ties."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


class Penalty(NamedTuple):
    """How to change one row of logits: those of the tokens `seen` are scaled, and then the `shifts` are added."""

    repetition: float
    seen: NDArray[np.int32]  # each once
    shifts: Mapping[int, float]


class LowRank(NamedTuple):
    """Adds up(down(x)) to the outputs from `first_output` on, before the activation."""

    first_output: int
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], already scaled


class Matrix(ABC):
    """A linear layer's weights, bias and activation, stored as its backend wants them. Results are float32."""

    @abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """The product for [..., inputs], outside any program."""

    @abstractmethod
    def lookup(self, ids: Tensor) -> Tensor:
        """Rows of the weight, so that a tied embedding needs no second copy."""

    @abstractmethod
    def set_adapter(self, adapter: int, updates: Sequence[LowRank]) -> None:
        """Between steps. Programs, built or not, then apply these to that adapter's rows. With none it is removed."""

    @abstractmethod
    def apply_adapted(self, x: Tensor, adapters: Tensor) -> Tensor:
        """`apply` for [rows, inputs], with each row's adapter id, which is on the host."""


class MatrixStack(ABC):
    """A matrix of one shape for each expert."""

    @abstractmethod
    def apply(self, x: Tensor, experts: Tensor) -> Tensor:
        """Each row of `x` through each of its `experts`, [rows, chosen], as [rows x chosen, outputs]."""


class Program(ABC):
    """Operations over named buffers of [rows, width], listed once and run for every batch."""

    @abstractmethod
    def embed(self, target: str, table: Matrix, scale: float = 1.0) -> None:
        """Set `target` to the scaled embeddings of the step's tokens, with those of its media in their places."""

    @abstractmethod
    def add_media(self, target: str, part: int) -> None:
        """Add that part of the media's embeddings, counted in widths of `target`, to their rows."""

    @abstractmethod
    def linear(
        self, source: str, target: str, matrix: Matrix, *, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        """Set `target` to matrix(norm(source)), or add that to it."""

    def mlp(
        self, source: str, target: str, up: Matrix, down: Matrix, *, norm: Norm | None = None, accumulate: bool = False
    ) -> None:
        """Two products in a row. What lies between them is in the buffer MLP_INNER, which nothing else may read."""
        self.linear(source, MLP_INNER, up, norm=norm)
        self.linear(MLP_INNER, target, down, accumulate=accumulate)

    @abstractmethod
    def columns(self, source: str, target: str, start: int, stop: int) -> None:
        """Let `target` name these columns of `source`, so that one product can serve several readers."""

    @abstractmethod
    def add_normed(self, source: str, target: str, norm: Norm) -> None:
        """Add norm(source) to `target`."""

    @abstractmethod
    def sigmoid_gate(self, source: str, target: str) -> None:
        """Multiply `target` by sigmoid(source)."""

    @abstractmethod
    def delta_net(self, source: str, gates: str, target: str, spec: DeltaNet, states: Tensor) -> None:
        """Convolve q, k and v, apply the gated delta rule over each sequence, and norm the result and gate it by z.

        `source` holds q, k, v and z side by side, and `gates` each value head's b and then each one's a.
        """

    @abstractmethod
    def attention(self, source: str, target: str, spec: Attention, cache: KVCache, *, keys: str | None = None) -> None:
        """Norm and rotate q and k, cache k and v, and attend over each sequence.

        `source` holds q, k and v side by side, or q alone if a buffer is named for the others.
        """

    @abstractmethod
    def experts(
        self, hidden: str, logits: str, routing: Routing, up: MatrixStack, down: MatrixStack, norm: Norm
    ) -> None:
        """Add to `hidden` the weighted down(up(norm(hidden))) of each row's experts. No other expert is run."""

    @abstractmethod
    def keep_logit_rows(self, buffer: str) -> None:
        """Later operations run on the step's logit rows of this buffer, and may read no other earlier one."""

    @abstractmethod
    def run(self, inputs: Mapping[str, Tensor], step: Step | None = None) -> Tensor:
        """Return the last operation's target in float32. The next run may overwrite it."""


class LoweredLatentAttention(Protocol):
    def add_to(self, program: Program, queries: str, latent: str, target: str, cache: KVCache) -> None:
        """`queries` holds each head's [RoPE, NoPE] parts, `latent` the row to cache, and `target` each head's value."""


class Backend(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype
    cheap_rows = 1  # a step with this many rows takes little longer than with one
    is_asynchronous = False  # its calls return before the work is done, and only `download` waits for it
    on_matrix: Callable[[Weight, Matrix], None] | None = None  # is told of each that `matrix` makes

    @abstractmethod
    def matrix(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none", *, role: Role | None = None
    ) -> Matrix:
        """The weight's name gives its device, and unless `role` does, whether it is quantized."""

    @abstractmethod
    def stack(self, experts: Sequence[Weight], activation: Activation = "none") -> MatrixStack: ...

    @abstractmethod
    def latent_attention(self, spec: LatentAttention) -> LoweredLatentAttention:
        """In whichever form suits this backend."""

    @abstractmethod
    def kv_cache(self, spec: CacheSpec, blocks: int, layer: int | None = None, *, int8: bool = False) -> KVCache:
        """Reserve a cache, beside that layer of the decoder. On a CPU it takes no memory until it is written."""

    @abstractmethod
    def state_cache(self, spec: CacheSpec, count: int, layer: int | None = None) -> Tensor:
        """The same for a recurrent layer: float32, [count, state size], with any contents."""

    @abstractmethod
    def program(self, max_rows: int) -> Program: ...

    @abstractmethod
    def attend(self, qkv: Tensor, spec: Attention, cache: KVCache, step: Step) -> Tensor:
        """`Program.attention` outside any program, on heads that are normed and rotated already."""

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Of [..., width], outside any program. The norm's weight is float32, contiguous and beside `x`."""

    def run_eagerly(self, rows: int, forward: Callable[[], Tensor]) -> Tensor:
        """Call a forward pass that is made of many operations outside any program."""
        return forward()

    def penalise(self, logits: Tensor, penalties: Mapping[int, Penalty]) -> None:
        """In place, by row."""
        for row, (repetition, seen, shifts) in penalties.items():
            if len(seen):
                values = logits[row, tokens := self.upload(torch.from_numpy(seen))]
                logits[row, tokens] = torch.where(values > 0, values / repetition, values * repetition)
            if shifts:
                logits[row, self.upload(torch.tensor([*shifts]))] += self.upload(torch.tensor([*shifts.values()]))

    def ban(self, logits: Tensor, masks: Mapping[int, TokenMask]) -> None:
        """In place, by row."""
        for row, mask in masks.items():
            logits[row].masked_fill_(self.upload(torch.from_numpy(mask)), -torch.inf)

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """An int32 token for each row, or NO_TOKEN where the logits hold a NaN or have no finite maximum."""

    def upload(self, values: Tensor) -> Tensor:
        return values.to(self.device)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Start copying them to the host. What it returns waits for the copies."""
        return lambda: [x.cpu() for x in tensors]

    def running_steps(self) -> AbstractContextManager[Any]:
        """What is launched inside this goes ahead of what encoders have launched."""
        return nullcontext()

    def run_encoder(self, encode: Callable[[], Tensor]) -> Tensor:
        """Call it beside the steps, which another thread runs. The result is on the host."""
        return encode().cpu()

    def self_check(  # noqa: B027
        self, vocabulary: int | None = None, attention: Sequence[Attention] = (), *, int8_cache: bool = False
    ) -> None:
        """Once a model is built, hold kernels that are compiled for it to the plain ones, and fall back to those.

        It is given what its programs do not show: the width of the logits that it will sample, and what `attend` gets.
        """

    def capture(self, program: Program, max_rows: int, context_length: int) -> bool:
        """Record a decoder's small steps as graphs, if it can. This may write to the cache."""
        return False
