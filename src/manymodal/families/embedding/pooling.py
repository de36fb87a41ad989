"""From an input's token states to its embedding, in float32."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from manymodal.core.errors import LoadError

Transform = Callable[[Tensor], Tensor]


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, first + 1 + len(states), device=states.device, dtype=states.dtype)
    return weights @ states / weights.sum()


# Each takes [tokens, width], and the position of the first of those tokens.
POOLINGS: Mapping[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, first: states[0],
    "max": lambda states, first: states.amax(0),
    "mean": lambda states, first: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, first: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, first: states[-1],
}
ACTIVATIONS: Mapping[str, Transform] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class PostPooling:
    """A Dense, LayerNorm or Normalize module that follows the pooling."""

    kind: str
    folder: Path
    inputs: int
    outputs: int
    bias: bool = True
    activation: str = "Identity"
    residual: bool = False


def activation_named(path: str) -> str:
    """Its key in ACTIVATIONS, from the path of its class."""
    if not str(path).startswith("torch.") or (name := path.rpartition(".")[2]) not in ACTIVATIONS:
        raise LoadError(f"The activation {path} is not supported.")
    return name


def load_step(step: PostPooling, device: torch.device) -> Transform:
    if step.kind == "Normalize":
        return F.normalize
    if (path := step.folder / "model.safetensors").is_file():
        stored = load_file(path)
    elif (path := step.folder / "pytorch_model.bin").is_file():
        stored = torch.load(path, map_location="cpu", weights_only=True)
    else:
        raise LoadError(f"{step.folder} has no weights.")

    def tensor(name: str, *shape: int) -> Tensor:
        if name not in stored or stored[name].shape != shape:
            raise LoadError(f"{path} lacks a tensor {name} of shape {list(shape)}.")
        return stored[name].to(device, torch.float32, copy=True)

    if step.kind == "LayerNorm":
        scale, shift = tensor("norm.weight", step.inputs), tensor("norm.bias", step.inputs)
        return lambda x: F.layer_norm(x, scale.shape, scale, shift)
    weight = tensor("linear.weight", step.outputs, step.inputs)
    bias = tensor("linear.bias", step.outputs) if step.bias else None
    bypass = tensor("residual.weight", *weight.shape) if step.residual and step.inputs != step.outputs else None

    def dense(x: Tensor) -> Tensor:
        y = ACTIVATIONS[step.activation](F.linear(x, weight, bias))
        return y + (x if bypass is None else F.linear(x, bypass)) if step.residual else y

    return dense


class Pooler:
    def __init__(self, poolings: Sequence[str], steps: Sequence[Transform]) -> None:
        self._poolings = [POOLINGS[name] for name in poolings]
        self._steps = steps

    def __call__(self, inputs: Sequence[Tensor], unpooled: Sequence[int]) -> Tensor:
        """`unpooled` counts the tokens to leave out at the start of each input."""
        pairs = zip(inputs, unpooled, strict=True)
        vectors = torch.stack([torch.cat([pool(x[n:].float(), n) for pool in self._poolings]) for x, n in pairs])
        # One by one on a CPU, where nothing else makes a result depend on its neighbours.
        return torch.cat([*map(self._transformed, vectors.split(1))]) if vectors.is_cpu else self._transformed(vectors)

    def _transformed(self, vectors: Tensor) -> Tensor:
        for step in self._steps:
            vectors = step(vectors)
        return vectors
