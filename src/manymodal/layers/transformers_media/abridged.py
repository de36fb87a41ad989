"""Makes a module on stand-in weights cheap to run at its real size, while each value still depends on what it did."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CHANNELS = 8


def leading(values: Any) -> Any:
    return values[0] if isinstance(values, tuple) else values


def pass_through(layers: Iterable[Any], is_skipped: Callable[[int], bool]) -> None:
    """A skipped layer returns its input, in the form in which the last one that ran returned as much."""
    outputs: dict[torch.Size, Any] = {}

    def shortened(own: Callable[..., Any], skips: bool) -> Callable[..., Any]:
        def forward(*arguments: Any, **named: Any) -> Any:
            if not isinstance(x := arguments[0] if arguments else named.get("hidden_states"), Tensor):
                return own(*arguments, **named)
            if skips and (form := outputs.get(x.shape)) is not None:
                return (x, *form[1:]) if isinstance(form, tuple) else x
            outputs.clear()
            if getattr(leading(output := own(*arguments, **named)), "shape", None) == x.shape:
                outputs[x.shape] = output
            return output

        return forward

    for index, layer in enumerate(layers):
        layer.forward = shortened(layer.forward, is_skipped(index))


def skip_repeated_layers(tower: Any) -> None:
    for layers in tower.modules():
        if isinstance(layers, torch.nn.ModuleList):
            kinds = [(type(one), [(name, x.shape) for name, x in one.named_parameters()]) for one in layers]
            repeats = {index for index in range(1, len(kinds)) if kinds[index] == kinds[index - 1]}
            pass_through(layers, repeats.__contains__)


def _thin_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **others: Any,
) -> Tensor:
    thin = [x[..., :1, :, :_CHANNELS].contiguous() for x in (query, key, value)]
    mask = attn_mask[..., :1, :, :] if attn_mask is not None and attn_mask.ndim > 2 else attn_mask
    mixed = F.scaled_dot_product_attention(thin[0], thin[1], thin[2], mask, is_causal=is_causal)
    return query[..., :1] + mixed.mean(-1, keepdim=True) * torch.linspace(-1, 1, value.shape[-1])


class ThinAttention(TorchFunctionMode):
    """PyTorch's attention uses a few channels of one head. A row still sees the rows that it would."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_thin_attention if func is F.scaled_dot_product_attention else func)(*args, **kwargs or {})
