"""Spreads a model's layers over GPUs, with accelerate's device map."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from manymodal.config.units import show_size
from manymodal.core.errors import InsufficientMemory


def _stand_in(size: int) -> nn.Module:
    module = nn.Module()
    module.register_parameter("bytes", nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), False))
    return module


def place_layers(rest: int, layers: Sequence[int], room: Mapping[int, int]) -> tuple[int, list[int]]:
    """The GPU for everything but the layers, and each layer's. All is in bytes, and a layer's includes its cache."""
    from accelerate import infer_auto_device_map

    roomiest = max(room, key=room.__getitem__)
    if rest + sum(layers) <= room[roomiest]:
        return roomiest, [roomiest] * len(layers)
    parts = nn.Sequential(*map(_stand_in, (rest, *layers)))
    memory: dict[int | str, int] = {"cpu": 0}
    memory.update(room.items())
    found = infer_auto_device_map(parts, memory, no_split_module_classes=["Module"], clean_result=False)
    places = [found[str(index)] for index in range(len(parts))]
    if not set(places) <= room.keys():
        free = ", ".join(show_size(size) for size in room.values())
        raise InsufficientMemory(f"The model needs {show_size(rest + sum(layers))}, and the GPUs have room for {free}.")
    return places[0], places[1:]
