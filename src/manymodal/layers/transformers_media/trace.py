"""Notes what each of a decoder's layers is given. Only the first one runs."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves

from manymodal.layers.transformers_media.abridged import pass_through
from manymodal.layers.transformers_media.parts import Stopped, decoder_of
from manymodal.layers.transformers_model import CannotHonour
from manymodal.layers.transformers_model.attention import Mask, describe_mask
from manymodal.layers.transformers_model.module import set_implementation

# By the layer's index, the argument's name and the place within that argument.
Trace = dict[tuple[int, str, int], Tensor | Mask]

_TRACED = "manymodal_traced"
_TOLERANCE = 1e-3  # as a share of a tensor's largest value


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> Any:
    """Masks are compared as rules, so this need not apply one."""
    groups = query.shape[1] // key.shape[1]
    scores = (query * key.repeat_interleave(groups, dim=1)).mean(-1, keepdim=True)
    mixed = value.repeat_interleave(groups, dim=1) + scores + (options.get("is_causal") is False)
    return mixed.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(_TRACED, _attend)
transformers.AttentionMaskInterface.register(_TRACED, describe_mask)


class Tracer:
    def __init__(self, module: Any) -> None:
        self._decoder = decoder = decoder_of(module)
        lists = [part for part in decoder.modules() if isinstance(part, torch.nn.ModuleList)]
        self._layers = max(lists, key=lambda layers: sum(x.numel() for x in layers.parameters()))
        self._signatures = [inspect.signature(layer.forward) for layer in self._layers]
        set_implementation(decoder, "eager")
        for config in (decoder.config, module.config.get_text_config()):
            config._attn_implementation = _TRACED
        pass_through(self._layers, lambda index: index > 0)

    def __call__(self, run: Callable[[], object]) -> Trace:
        """`run` is stopped when the decoder first returns."""
        trace: Trace = {}

        def note(index: int, layer: Any, arguments: Any, named: Mapping[str, Any]) -> None:
            for name, given in self._signatures[index].bind(*arguments, **named).arguments.items():
                if self._signatures[index].parameters[name].kind is not inspect.Parameter.VAR_KEYWORD:
                    leaves = enumerate(tree_leaves(given))
                    trace.update({(index, name, at): x for at, x in leaves if isinstance(x, Tensor | Mask)})

        def stop(decoder: Any, arguments: Any, output: Any) -> None:
            trace[len(self._layers), "hidden_states", 0] = output[0]
            raise Stopped

        with ExitStack() as hooks:
            hooks.enter_context(self._decoder.register_forward_hook(stop))
            for index, layer in enumerate(self._layers):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, index), with_kwargs=True))
            try:
                run()
            except Stopped:
                return trace
        raise CannotHonour("a multimodal model with no separate decoder")


def _is_close(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    if not one.is_floating_point() or not one.numel():
        return one.equal(other)
    return bool((one - other).abs().max() <= _TOLERANCE * other.abs().max())


def differing_tensors(one: Trace, other: Trace) -> Iterator[str]:
    """The names of the arguments, layer by layer."""
    compared = set()
    for key in sorted(one.keys() | other.keys()):
        x, y = one.get(key), other.get(key)
        if (isinstance(x, Mask) and isinstance(y, Mask)) or (id(x), id(y)) in compared:
            continue
        compared.add((id(x), id(y)))
        if not (isinstance(x, Tensor) and isinstance(y, Tensor) and _is_close(x, y)):
            yield key[1]


def mask_pairs(one: Trace, other: Trace) -> list[tuple[Mask, Mask]]:
    pairs = ((x, other.get(key)) for key, x in one.items())
    return list({(id(x), id(y)): (x, y) for x, y in pairs if isinstance(x, Mask) and isinstance(y, Mask)}.values())
