"""What the encoders share: bidirectional layers over one input at a time, and small projections."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from manymodal.backends.cache import BLOCK_TOKENS, blocks_for
from manymodal.backends.ops import Activation, Attention, Backend, Heads, Matrix, Norm, Program
from manymodal.backends.rope import Rope
from manymodal.backends.step import Segment, step_of
from manymodal.layers.attention import SelfAttention
from manymodal.layers.mlp import Mlp
from manymodal.layers.norm import layer_norm
from manymodal.layers.residual import HIDDEN, Layer
from manymodal.weights.store import Weights

# Inputs up to this size reuse one set of buffers. A larger one gets its own, which are freed after it.
_KEPT_ROWS = 2048

ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def missing_activation(name: str) -> str | None:
    return None if name in ACTIVATIONS else f"the {name} activation"


@dataclass(frozen=True)
class LayerShape:
    width: int
    inner: int
    head_count: int
    eps: float
    activation: Activation
    rope: Rope | None = None

    @property
    def attention(self) -> Attention:
        size = self.width // self.head_count
        return Attention(Heads(self.head_count, self.head_count, size), scale=size**-0.5, causal=False, rope=self.rope)


@dataclass(frozen=True)
class LayerNames:
    """Where a pre-norm layer's tensors are. The defaults are timm's."""

    attention_norm: str = "norm1"
    qkv: Sequence[str] = ("attn.qkv",)
    out: str = "attn.proj"
    mlp_norm: str = "norm2"
    up: str = "mlp.fc1"
    down: str = "mlp.fc2"
    unbiased: str | None = None  # one of `qkv`


def load_layer(shape: LayerShape, names: LayerNames, weights: Weights, backend: Backend) -> Layer:
    width, part = shape.width, 3 * shape.width // len(names.qkv)
    qkv, _ = weights.linear(dict.fromkeys(names.qkv, part), width, bias=False)
    biases = {name: weights.tensor(f"{name}.bias", part) for name in names.qkv if name != names.unbiased}
    zeros = torch.zeros_like(next(iter(biases.values())))
    return Layer(
        SelfAttention(
            layer_norm(weights, names.attention_norm, width, shape.eps),
            backend.matrix(qkv, torch.cat([biases.get(name, zeros) for name in names.qkv])),
            shape.attention,
            backend.matrix(*weights.linear({names.out: width}, width, bias=True)),
        ),
        Mlp(
            layer_norm(weights, names.mlp_norm, width, shape.eps),
            backend.matrix(*weights.linear({names.up: shape.inner}, width, bias=True), shape.activation),
            backend.matrix(*weights.linear({names.down: width}, shape.inner, bias=True)),
        ),
    )


class _AnySize:
    """A program for inputs of any number of rows."""

    def __init__(self, build: Callable[[int], Program], kept_rows: int = _KEPT_ROWS) -> None:
        self._build, self._kept_rows = build, kept_rows
        self._kept = build(kept_rows)

    def for_rows(self, rows: int) -> Program:
        return self._kept if rows <= self._kept_rows else self._build(rows)


class Stack:
    """Layers in which every row sees every other, or every other in its window."""

    def __init__(self, backend: Backend, layers: Sequence[Layer], *, one_of: int = 1) -> None:
        """A tower that is cut into `one_of` stacks keeps no more memory than a whole one."""

        def build(rows: int) -> Program:
            program = backend.program(rows)
            # No layer reads another's keys, so one cache does for all.
            cache = backend.kv_cache(layers[0].attention.cache_spec, blocks_for(rows))
            for layer in layers:
                layer.add_to(program, cache)
            return program

        self._programs = _AnySize(build, _KEPT_ROWS // one_of)

    def __call__(self, x: Tensor, positions: Tensor | None = None, windows: Sequence[int] = ()) -> Tensor:
        """`windows` are the numbers of rows that see each other, in order."""
        windows = windows or [len(x)]
        starts = [0, *accumulate(map(blocks_for, windows))]
        segments = [Segment(0, rows, {None: range(*own)}) for rows, own in zip(windows, pairwise(starts), strict=True)]
        step = step_of(segments, positions=None if positions is None else positions.numpy())
        return self._programs.for_rows(starts[-1] * BLOCK_TOKENS).run({HIDDEN: x}, step).clone()


class Projection:
    """Linear layers in a row, each of which may have a norm before it."""

    def __init__(self, backend: Backend, *steps: Matrix | tuple[Norm, Matrix]) -> None:
        def build(rows: int) -> Program:
            program = backend.program(rows)
            for index, step in enumerate(steps):
                norm, matrix = step if isinstance(step, tuple) else (None, step)
                program.linear(str(index), str(index + 1), matrix, norm=norm)
            return program

        self._programs = _AnySize(build)

    def __call__(self, x: Tensor) -> Tensor:
        return self._programs.for_rows(len(x)).run({"0": x}).clone()


def convolution(
    weights: Weights, name: str, backend: Backend, *shape: int, activation: Activation = "none"
) -> Projection:
    """A convolution's filters, for windows that the caller has cut out and flattened."""
    filters, bias = weights.matrix(name, *shape), weights.tensor(f"{name}.bias", shape[0])
    return Projection(backend, backend.matrix(filters, bias, activation))


def squares(grid: Tensor, size: int) -> Tensor:
    """[channels, height, width] as a row for each square, in reading order, channel first. A remainder is unused."""
    return grid.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4).flatten(2).flatten(0, 1)
