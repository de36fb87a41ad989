"""Finds a module's recurrent mixers, and makes each kind go on from a given state for any number of rows."""

import inspect
import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.layers.transformers_model.recurrent import Recur

_SCAN_CHUNK = 64  # Mamba-2's scan pads to whole chunks, and its cost for each token grows with their size

# It advises packages that only a GPU can use, and every hybrid is rehearsed on a CPU.
logging.getLogger("transformers.integrations.hub_kernels").addFilter(
    lambda record: "is falling back to its reference PyTorch implementation" not in str(record.msg)
)


def mixers_of(module: Any) -> list[Any]:
    """The parts that have a convolution over time, and a state."""
    return [
        part
        for part in module.modules()
        if any(isinstance(child, torch.nn.Conv1d) for child in part.children())
        and (hasattr(part, "rg_lru") or "cache" in inspect.signature(part.forward).parameters)
    ]


def divert(mixer: Any, number: int, recur: Recur) -> None:
    kind = _griffin if hasattr(mixer, "rg_lru") else _zamba if hasattr(mixer, "dt_proj_weight") else _through_its_cache
    mixer.forward = kind(mixer, number, recur)


def _through_its_cache(mixer: Any, number: int, recur: Recur) -> Any:
    own, chunk_size, is_mamba_1 = mixer.forward, getattr(mixer, "chunk_size", None), hasattr(mixer, "dt_proj")

    def forward(hidden_states: Tensor, cache: Any = None, **options: Any) -> Tensor:
        def mix(x: Tensor, states: Any) -> Tensor:
            if chunk_size:
                mixer.chunk_size = min(chunk_size, _SCAN_CHUNK, x.shape[1])
            if is_mamba_1:  # its scan starts from zeros, except for the rows whose states are asked for
                states.get_recurrent_states_to_keep = lambda *_: x.shape[1]
            return own(x, cache=states, **options)

        return recur(number, mix, hidden_states)

    return forward


def _zamba(mixer: Any, number: int, recur: Recur) -> Any:
    """Its scan goes on from a state only for a single row. Its projections still take all of a step's rows at once."""
    own, project_in, project_out = mixer.forward, mixer.in_proj.forward, mixer.out_proj.forward
    mixer.in_proj.forward = mixer.out_proj.forward = lambda x: x

    def mix(x: Tensor, states: Any) -> Tensor:
        return torch.cat([own(row, cache=states) for row in x.split(1, dim=1)], dim=1)

    return lambda hidden_states, **_: project_out(recur(number, mix, project_in(hidden_states)))


def _griffin(block: Any, number: int, recur: Recur) -> Any:
    """RecurrentGemma's block keeps one sequence's states in itself, and starts afresh at position 0."""
    convolution, unit = block.conv_1d, block.rg_lru

    def mix(rows: Tensor, states: Any) -> Tensor:
        x, positions, taps = rows[..., :-1].mT, rows[..., -1], block.conv1d_width
        unit.recurrent_states = states.get_recurrent_state(0, state_idx=0)
        recent = F.pad(states.update_conv_state(x, 0, conv_kernel_size=taps), (taps - 1, 0))
        mixed = F.conv1d(recent, convolution.weight, convolution.bias, groups=convolution.groups)
        y = unit(mixed[..., -x.shape[2] :].mT, positions)
        states.update_recurrent_state(unit.recurrent_states, 0)
        return y

    def forward(x: Tensor, position_ids: Tensor, **_: Any) -> tuple[Tensor, None]:
        with_positions = torch.cat([block.linear_x(x), position_ids[..., None]], dim=-1)
        return block.linear_out(recur(number, mix, with_positions) * block.act_fn(block.linear_y(x))), None

    return forward
