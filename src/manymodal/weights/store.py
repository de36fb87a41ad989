"""Reads tensors from safetensors shards, one at a time, checking each shape."""

import copy
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from manymodal.backends.ops import Norm
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError

_IN_A_STACK = re.compile(r"(.*?)\.(\d+)\.")
_ENCODERS = re.compile("vis|audio|projector")


def _size_as(tensor: Any, dtype: torch.dtype) -> int:
    kind = tensor.get_dtype().partition("_")[0]  # such as BF16, I32 or F8
    bits = int("".join(filter(str.isdigit, kind)) or 8)
    return math.prod(tensor.get_shape()) * (dtype.itemsize if "F" in kind and bits >= 16 else max(bits // 8, 1))


class Weights:
    def __init__(self, checkpoint: Checkpoint, on_read: Callable[[int], object] = lambda size: None) -> None:
        self._folder = checkpoint.folder
        self._prefix = ""
        self._on_read = on_read
        self._shard_of: dict[str, Path] = {}
        for name in checkpoint.weight_files():
            path = checkpoint.folder / name
            try:
                with safe_open(path, "pt") as shard:
                    self._shard_of.update(dict.fromkeys(shard.keys(), path))
            except (SafetensorError, OSError) as error:
                raise LoadError(f"{path} is missing, cut short or damaged ({error}). Download it again.") from error

    def under(self, prefix: str) -> "Weights":
        scoped = copy.copy(self)
        scoped._prefix = f"{self._prefix}{prefix}."
        return scoped

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._shard_of

    def tensor(self, name: str, *shape: int) -> Tensor:
        name = self._prefix + name
        if name not in self._shard_of:
            raise LoadError(f"The weights in {self._folder} lack the tensor {name}.")
        # Opening the shard anew each time lets go of its pages, so weights are never resident twice.
        with safe_open(self._shard_of[name], "pt") as shard:
            tensor = shard.get_tensor(name)
        if tensor.shape != shape:
            raise LoadError(
                f"The tensor {name} in {self._folder} has shape {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}."
            )
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise LoadError(f"The tensor {name} in {self._folder} is quantized ({tensor.dtype}).")
        self._on_read(tensor.nbytes)
        return tensor

    def stored_dtype(self) -> torch.dtype:
        """That of the first matrix."""
        for name, path in self._shard_of.items():
            with safe_open(path, "pt") as shard:
                if len((part := shard.get_slice(name)).get_shape()) == 2:
                    return part[:1].dtype
        raise LoadError(f"The weights in {self._folder} hold no matrices.")

    def sizes_as(self, dtype: torch.dtype) -> tuple[int, list[int]]:
        """The bytes of all but the decoder's layers, and of each layer, with floating-point tensors in `dtype`."""
        total, stacks = 0, defaultdict[str, Counter[int]](Counter)
        for path in set(self._shard_of.values()):
            with safe_open(path, "pt") as shard:
                for name in shard.keys():  # noqa: SIM118
                    total += (size := _size_as(shard.get_slice(name), dtype))
                    if (layer := _IN_A_STACK.match(name)) and not _ENCODERS.search(layer[1]):
                        stacks[layer[1]][int(layer[2])] += size
        layers = max(stacks.values(), key=Counter.total, default=Counter())
        return total - layers.total(), [size for _, size in sorted(layers.items())]

    def linear(self, outputs: dict[str, int], inputs: int, *, bias: bool) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of layers that read the same input, stacked as one."""
        parts = [self.tensor(f"{name}.weight", width, inputs) for name, width in outputs.items()]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        if not bias:
            return weight, None
        return weight, torch.cat([self.tensor(f"{name}.bias", width) for name, width in outputs.items()])

    def rms_norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width).clone(), eps)

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width).clone(), eps, self.tensor(f"{name}.bias", width).clone())
