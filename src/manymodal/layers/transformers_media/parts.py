"""Finds the decoder within a multimodal module, and what the module hands to it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from manymodal.layers.transformers_model import CannotHonour
from manymodal.layers.transformers_model.module import empty_module

Inputs = Mapping[str, Any]  # from the model's processor

CPU = torch.device("cpu")


class Blueprint(NamedTuple):
    config: Any
    auto_class: str

    def empty_module(self, device: torch.device, attention: str | None = None) -> Any:
        """By default each part has the attention that transformers would choose for it."""
        return empty_module(self.config, device, self.auto_class, attention)


class Stopped(Exception):
    """Ends a forward pass of which only the start is wanted."""


def name_of(module: Any, part: Any) -> str:
    return next(name for name, other in module.named_modules() if other is part)


def decoder_of(module: Any) -> Any:
    if (decoder := module.get_decoder()) is module or module.get_output_embeddings() is None:
        raise CannotHonour("a multimodal model with no separate decoder")
    return decoder


def beside_decoder(module: Any) -> Iterator[tuple[str, Any]]:
    """The largest parts that hold neither the decoder nor the head."""
    kept = [f"{name_of(module, part)}." for part in (decoder_of(module), module.get_output_embeddings())]

    def walk(parent: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, child in parent.named_children():
            if not any(path.startswith(f"{prefix}{name}.") for path in kept):
                yield prefix + name, child
            elif f"{prefix}{name}." not in kept:
                yield from walk(child, f"{prefix}{name}.")

    return walk(module, "")


def inputs_on(device: torch.device, inputs: Inputs) -> Inputs:
    """In float32, as the module is."""
    return tree_map_only(Tensor, lambda x: (x.float() if x.is_floating_point() else x).to(device), dict(inputs))


def _given_to_decoder(module: Any, inputs: Inputs) -> Tensor:
    given = []

    def stop(decoder: Any, arguments: Any, named: Mapping[str, Any]) -> None:
        given.append(named.get("inputs_embeds"))
        raise Stopped

    try:
        with decoder_of(module).register_forward_pre_hook(stop, with_kwargs=True):
            module(**inputs)
    except Stopped:
        if given[0] is not None and given[0].shape[:2] == inputs["input_ids"].shape:
            return given[0][0]
    raise CannotHonour("media that does not take the place of tokens")


def embed(module: Any, inputs: Inputs, device: torch.device = CPU) -> tuple[Tensor, Tensor]:
    """A row for each token, as the decoder would get it, and whether the media changed that row."""
    inputs = inputs_on(device, inputs)
    rows = _given_to_decoder(module, inputs)
    return rows, (rows != _given_to_decoder(module, {"input_ids": inputs["input_ids"]})).any(-1)
