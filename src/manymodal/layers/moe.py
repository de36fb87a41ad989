"""Loads SwiGLU feed-forward layers in Llama's layout, dense or as a mixture of experts."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from manymodal.backends.ops import Kernels, Routing
from manymodal.layers.attention import DenseFeedForward, MixtureOfExperts
from manymodal.weights.store import Weights


def load_dense(config: Any, layer: Weights, kernels: Kernels, *, bias: bool = False) -> DenseFeedForward:
    width, inner, mlp = config.hidden_size, config.intermediate_size, layer.under("mlp")
    return DenseFeedForward(
        layer.rms_norm("post_attention_layernorm", width, config.rms_norm_eps),
        kernels.matrix(*mlp.linear({"gate_proj": inner, "up_proj": inner}, width, bias=bias), "swiglu"),
        kernels.matrix(*mlp.linear({"down_proj": width}, inner, bias=bias)),
    )


def load_experts(
    config: Any, routing: Routing, shared: tuple[str, int], layer: Weights, kernels: Kernels
) -> MixtureOfExperts:
    """`shared` is the name and width of the MLP that every token runs."""
    width, mlp = config.hidden_size, layer.under("mlp")
    size = config.moe_intermediate_size
    up, down = [], []
    for name, inner in [*((f"experts.{index}", size) for index in range(routing.experts)), shared]:
        if not inner:
            continue
        gated = mlp.under(name).linear({"gate_proj": inner, "up_proj": inner}, width, bias=False)[0]
        out = mlp.tensor(f"{name}.down_proj.weight", width, inner)
        # An MLP is the sum of its slices, so the wide shared one runs as several experts of the common size.
        gated = gated.unflatten(0, (2, inner))
        if missing := -inner % size:
            gated, out = F.pad(gated, (0, 0, 0, missing)), F.pad(out, (0, missing))
        up += [kernels.matrix(part.flatten(0, 1), None, "swiglu") for part in gated.split(size, dim=1)]
        down += [kernels.matrix(part) for part in out.split(size, dim=1)]

    gates = {"gate": routing.experts} | ({"shared_expert_gate": 1} if routing.gated_shared else {})
    return MixtureOfExperts(
        layer.rms_norm("post_attention_layernorm", width, config.rms_norm_eps),
        kernels.unquantized().matrix(*mlp.linear(gates, width, bias=False)),
        replace(routing, shared=len(up) - routing.experts),
        up,
        down,
    )
