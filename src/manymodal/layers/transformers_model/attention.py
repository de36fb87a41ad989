"""Reads what a module asks of transformers' interfaces for attention and masks, and refuses what ours would ignore."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from manymodal.backends.cache import CacheSpec, Window, first_visible
from manymodal.backends.ops import Attention, Heads
from manymodal.layers.transformers_model import CannotHonour

_HONOURED = ("scaling", "softcap", "s_aux", "sliding_window", "is_causal")
# Models hand these on from their own callers, and no attention function but FlashAttention's reads them.
_PASSED_THROUGH = ("position_ids", "cache_position", "use_cache", "logits_to_keep", "return_dict")
_FARTHEST = 1 << 24


class _EndlessTables(TorchFunctionMode):
    """A rule may look tokens up in a table as long as the input. If it says the same of all, so it would of more."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and len(args[1]) == args[0].ndim:
            table, indices = args
            if all(isinstance(index, Tensor) for index in indices) and len(values := table.unique()) == 1:
                return values[0].expand(torch.broadcast_shapes(*(index.shape for index in indices)))
        return func(*args, **kwargs or {})


@dataclass
class Mask:
    """Stands in for a mask tensor. It holds the rule that one would be made from."""

    allows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # by batch, head, query and key
    local_size: int | None

    def __getitem__(self, index: object) -> "Mask":
        if isinstance(index, tuple) and all(part in (slice(None), slice(0, None)) for part in index):
            return self
        raise CannotHonour("attention whose mask the model makes itself")

    @cached_property
    def window(self) -> Window | None:
        size = self.local_size
        landmarks = torch.tensor([0, *(2**power for power in range(1, 25)), *(k * (size or 0) for k in (1, 2, 3))])
        queries = (landmarks[:, None] + torch.arange(-2, 3)).clamp(0, _FARTHEST).unique()
        keys = torch.cat([queries, (queries - (size or 0)).clamp(min=0)])
        zero = torch.zeros((), dtype=torch.long)
        with _EndlessTables():
            allowed = self.allows(zero, zero, queries[:, None], keys)
        for window in (Window(size), Window(size, chunked=True)) if size else (None,):
            firsts = torch.tensor([first_visible(window, query) for query in queries.tolist()])
            if allowed.equal((firsts[:, None] <= keys) & (keys <= queries[:, None])):
                return window
        raise CannotHonour("attention that is not causal, windowed or chunked")


def describe_mask(*, mask_function: Any, local_size: int | None = None, **others: Any) -> Mask:
    return Mask(mask_function, local_size)


class AttentionRecorder:
    """Notes each call of a forward pass, in order."""

    def __init__(self) -> None:
        self.specs: list[Attention] = []
        self.cache_specs: list[CacheSpec] = []
        self._keys_and_values: list[tuple[Tensor, Tensor]] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: object, options: Mapping[str, Any]) -> Tensor:
        for name, given in options.items():
            if name not in (*_HONOURED, *_PASSED_THROUGH) and (isinstance(given, Tensor) or given):
                raise CannotHonour(f"attention with {name}")
        if not isinstance(mask, Mask):
            raise CannotHonour("attention whose mask the model makes itself")
        if options.get("is_causal") is False or key.shape[2] != query.shape[2] or query.shape[0] != 1:
            raise CannotHonour("attention over anything but the tokens so far")
        if (size := options.get("sliding_window")) and mask.window != Window(size):
            raise CannotHonour("a sliding window that its mask does not have")
        heads = Heads(query.shape[1], key.shape[1], max(query.shape[3], value.shape[3]))
        scale = options.get("scaling") or query.shape[3] ** -0.5
        self.specs.append(spec := Attention(heads, scale, window=mask.window, soft_cap=options.get("softcap")))
        self.cache_specs.append(replace(spec.cache_spec, shared_with=self._owner(key, value, spec.cache_spec)))
        self._keys_and_values.append((key, value))
        return value.repeat_interleave(heads.query // heads.kv, dim=1).transpose(1, 2).contiguous()

    def _owner(self, key: Tensor, value: Tensor, spec: CacheSpec) -> int | None:
        """The earlier call that was given these very tensors."""
        earlier = enumerate(self._keys_and_values)
        return next((i for i, (k, v) in earlier if k is key and v is value and self.cache_specs[i] == spec), None)
