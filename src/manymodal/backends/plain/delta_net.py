"""The gated delta net, one token at a time."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.cache import NO_STATE
from manymodal.backends.ops import DeltaNet
from manymodal.backends.plain.norms import apply_norm
from manymodal.backends.step import Step

L2_EPS = 1e-6


def placed_on(spec: DeltaNet, device: torch.device) -> DeltaNet:
    """With its tensors contiguous and in float32."""

    def placed(values: Tensor) -> Tensor:
        return values.to(device, torch.float32).contiguous()

    norm = replace(spec.norm, weight=placed(spec.norm.weight))
    return DeltaNet(spec.shape, placed(spec.convolution), placed(spec.decay_rate), placed(spec.decay_bias), norm)


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()


def _over_sequence(qkv: Tensor, gates: Tensor, spec: DeltaNet, state: Tensor) -> tuple[Tensor, Tensor]:
    """Returns [rows, value heads, value size], and the state after the last row."""
    shape, rows = spec.shape, len(qkv)
    recent, memory = state.tensor_split([(shape.taps - 1) * shape.qkv_width])
    inputs = torch.cat([recent.view(shape.taps - 1, shape.qkv_width), qkv])
    mixed = F.silu((inputs.unfold(0, shape.taps, 1) * spec.convolution).sum(-1))
    keyed, values = mixed.tensor_split([shape.qkv_width - shape.value_width], dim=1)
    by_head = _unit(keyed.view(rows, 2, shape.key_heads, shape.key_size))
    queries, keys = by_head.repeat_interleave(shape.value_heads // shape.key_heads, dim=2).unbind(1)
    values = values.view(rows, shape.value_heads, shape.value_size)
    b, a = gates.chunk(2, dim=1)
    betas, decays = b.sigmoid(), (-spec.decay_rate * F.softplus(a + spec.decay_bias)).exp()

    memory, outputs = memory.view(shape.value_heads, shape.key_size, shape.value_size), []
    for query, key, value, beta, decay in zip(queries, keys, values, betas, decays, strict=True):
        memory = memory * decay[:, None, None]
        delta = (value[:, None] - key[:, None] @ memory) * beta[:, None, None]
        memory = memory + key[:, :, None] * delta
        outputs.append((query[:, None] @ memory)[:, 0])
    return torch.stack(outputs) * shape.key_size**-0.5, torch.cat([inputs[rows:].flatten(), memory.flatten()])


def delta_net(source: Tensor, gates: Tensor, spec: DeltaNet, states: Tensor, step: Step) -> Tensor:
    qkv, z = source.float().tensor_split([spec.shape.qkv_width], dim=1)
    counts, outputs = [rows for _, rows in step.extents()], []
    by_sequence = zip(qkv.split(counts), gates.float().split(counts), step.states.tolist(), strict=True)
    for own_qkv, own_gates, (read, written) in by_sequence:
        before = states.new_zeros(states.shape[1]) if read == NO_STATE else states[read]
        output, after = _over_sequence(own_qkv, own_gates, spec, before)
        outputs.append(output)
        if written != NO_STATE:
            states[written] = after
    return apply_norm(torch.cat(outputs), spec.norm).flatten(1) * F.silu(z)
