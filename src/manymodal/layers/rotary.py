"""RoPE's frequencies, from a config."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from manymodal.backends.rope import Rope

# Their frequencies never change within the model's positions. Dynamic scaling sets in only past those.
_FIXED_TYPES = ("default", "linear", "llama3", "yarn", "dynamic")


def plain_frequencies(base: float, channels: int) -> Tensor:
    return 1.0 / base ** (torch.arange(0, channels, 2).float() / channels)


def pairs_into_halves(rows: Tensor, dim: int) -> Tensor:
    """Reorders channels that rotate with their neighbour into the two halves that the kernels pair."""
    return rows.unflatten(dim, (-1, 2)).transpose(dim, dim + 1).flatten(dim, dim + 1)


def _parameters(config: Any, layer_type: str | None) -> Any:
    return config.rope_parameters[layer_type] if layer_type else config.rope_parameters


def missing_rope_feature(config: Any, layer_type: str | None = None) -> str | None:
    parameters = _parameters(config, layer_type)
    if (kind := parameters.get("rope_type")) not in _FIXED_TYPES:
        return f"{kind} rotary scaling"
    return "partial rotary embeddings" if parameters.get("partial_rotary_factor", 1) != 1 else None


def rope_from_config(config: Any, channels: int, layer_type: str | None = None) -> Rope:
    """`layer_type` is for a config that has a table for each type of layer."""
    parameters = _parameters(config, layer_type)
    frequencies, gain = plain_frequencies(parameters["rope_theta"], channels), 1.0
    if parameters["rope_type"] != "default":
        frequencies, gain = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, layer_type=layer_type)
    sections = parameters.get("mrope_section")
    return Rope(frequencies, gain, torch.arange(3).repeat_interleave(torch.tensor(sections)) if sections else None)
