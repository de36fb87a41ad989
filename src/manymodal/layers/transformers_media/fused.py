"""Runs the SigLIP or CLIP layers within a module's tower as our programs."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manymodal.layers.vit import missing_activation

_LAYER_CLASSES = ("SiglipEncoderLayer", "CLIPEncoderLayer")


class Run(NamedTuple):
    """Consecutive layers, of which only the last one's output is read."""

    names: Sequence[str]
    layers: Sequence[Any]
    config: Any


def runs_of_layers(module: Any) -> list[Run]:
    stated = getattr(module.config, "vision_feature_layer", None) or ()
    read = [stated] if isinstance(stated, int) else stated  # counted among the tower's input and its layers' outputs
    runs = []
    for path, part in module.named_modules():
        layers: list[Any] = [*part] if isinstance(part, torch.nn.ModuleList) else []
        if not layers or type(layers[0]).__name__ not in _LAYER_CLASSES:
            continue
        if not missing_activation((config := layers[0].mlp.config).hidden_act):
            for start, end in pairwise(sorted({0, len(layers), *(index % (len(layers) + 1) for index in read)})):
                runs.append(Run([f"{path}.{index}" for index in range(start, end)], layers[start:end], config))
    return runs


def fuse_layers(layers: Sequence[Any], run: Callable[[Tensor], Tensor]) -> None:
    """`run` does the work of all of them on one tile. Between them there are only NaNs, which show if they are read."""

    def put_off(x: Any, *others: Any, **named: Any) -> Any:
        if hasattr(x, "input_of_run"):
            return x
        unknown = x.new_full((), torch.nan).expand(x.shape)
        unknown.input_of_run = x
        return unknown

    def finish(x: Tensor, attention_mask: Tensor | None = None, **named: Any) -> Tensor:
        assert attention_mask is None
        return torch.stack([run(tile) for tile in getattr(x, "input_of_run", x)])

    for layer in layers:
        layer.forward = finish if layer is layers[-1] else put_off
