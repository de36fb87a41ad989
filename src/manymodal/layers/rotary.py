"""RoPE's frequencies, from a config."""

from collections.abc import Sequence
from dataclasses import replace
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


def missing_rope_feature(config: Any, layer_type: str | None = None, *, partial: bool = False) -> str | None:
    """`partial` is for a decoder that may rotate only the start of each head."""
    parameters = _parameters(config, layer_type)
    if (kind := parameters.get("rope_type")) not in _FIXED_TYPES:
        return f"{kind} rotary scaling"
    return "partial rotary embeddings" if not partial and parameters.get("partial_rotary_factor", 1) != 1 else None


def rope_from_config(config: Any, channels: int, layer_type: str | None = None) -> Rope:
    """`layer_type` is for a config that has a table for each type of layer."""
    parameters = _parameters(config, layer_type)
    frequencies, gain = plain_frequencies(parameters["rope_theta"], channels), 1.0
    if parameters["rope_type"] != "default":
        frequencies, gain = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, layer_type=layer_type)
    return Rope(frequencies, gain)


def with_sections(rope: Rope, sections: Sequence[int]) -> Rope:
    """M-RoPE in which time, row and column each have a run of so many frequencies."""
    return replace(rope, axes=(torch.arange(len(sections)) % 3).repeat_interleave(torch.tensor(sections)))


def with_interleaved_sections(rope: Rope, sections: Sequence[int]) -> Rope:
    """M-RoPE in which the three take turns, and time has what row and column leave."""
    axes = torch.zeros(len(rope.frequencies), dtype=torch.long)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return replace(rope, axes=axes)
