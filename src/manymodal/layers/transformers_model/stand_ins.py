"""Made-up weights that take no memory and almost no time, and that note how a module uses each matrix."""

import math
import re
import zlib
from collections import defaultdict
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from manymodal.layers.transformers_model import CannotHonour
from manymodal.layers.transformers_model.matrices import Handle
from manymodal.layers.transformers_model.module import put

Use = Literal["product", "transposed product", "lookup", "tensor"]

_LARGEST_TENSOR = 1 << 25
_GOLDEN_ANGLE = 2.399963


class Uses:
    """Layers and experts count as one, so that an expert that was never chosen is known by its siblings."""

    def __init__(self) -> None:
        self._seen: defaultdict[str, set[Use]] = defaultdict(set)

    def of(self, name: str) -> set[Use]:
        return self._seen[re.sub(r"\.\d+(?=\.)", ".*", name)]

    def can_be_packed(self, name: str) -> bool:
        return self.of(name) in ({"product"}, {"transposed product"}, {"lookup"}, {"product", "lookup"})

    def without_lookups(self) -> "Uses":
        """A tower's tables are small, and it may resize one for a picture of another size."""
        others = Uses()
        others._seen.update({name: uses for name, uses in self._seen.items() if "lookup" not in uses})
        return others


class _StandIn:
    """A matrix in which each output is a multiple of one input."""

    def __init__(self, name: str, shape: tuple[int, ...], uses: Uses) -> None:
        self._name, self._shape, self._uses = name, shape, uses.of(name)
        self._seed = zlib.crc32(name.encode()) % 1000

    def product(self, x: Tensor, transposed: bool, experts: Tensor | None) -> Tensor:
        self._uses.add("transposed product" if transposed else "product")
        outputs, inputs = self._shape[:-3:-1] if transposed else self._shape[-2:]
        assert x.shape[1] == inputs
        places = torch.arange(outputs)
        picks = places * 7919 + self._seed
        if experts is None:
            picked = x.gather(1, (picks % inputs).expand(len(x), -1))
        else:
            picked = x.repeat_interleave(experts.shape[1], dim=0).gather(1, (picks + experts.reshape(-1, 1)) % inputs)
        return picked.mul_(((places + self._seed) * _GOLDEN_ANGLE).cos() * math.sqrt(2))

    def lookup(self, ids: Tensor) -> Tensor:
        self._uses.add("lookup")
        distinct, places = ids.unique(return_inverse=True)
        return ((distinct[:, None] + self._seed) % 997 * torch.arange(1, self._shape[1] + 1) % 1009).sin()[places]

    def tensor(self) -> Tensor:
        self._uses.add("tensor")
        return self._values

    @cached_property
    def _values(self) -> Tensor:
        if math.prod(self._shape) > _LARGEST_TENSOR:
            raise CannotHonour(f"the way in which it uses {self._name}")
        return torch.randn(self._shape, generator=torch.Generator().manual_seed(self._seed)) / self._shape[-1] ** 0.5


def put_stand_ins(module: Any, uses: Uses) -> None:
    """Gains are about a half, so that rounding errors do not grow from layer to layer."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in list(module.named_parameters(remove_duplicate=False)):
        shape = tuple(parameter.shape)
        if not parameter.is_floating_point():
            put(module, name, torch.zeros(shape, dtype=parameter.dtype))
        elif len(shape) in (2, 3):
            put(module, name, Handle.of(_StandIn(name, shape, uses), shape, torch.device("cpu")))
        else:
            put(module, name, 0.1 * torch.randn(shape, generator=generator) + (0 if name.endswith("bias") else 0.5))
