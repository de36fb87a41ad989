"""Our side of transformers' interface for experts. The router and the activation stay the model's own."""

from typing import Any

from torch import Tensor

from manymodal.layers.transformers_model import CannotHonour
from manymodal.layers.transformers_model.matrices import Handle


def _project(module: Any, name: str, x: Tensor, experts: Tensor) -> Tensor:
    if not isinstance(weight := getattr(module, name), Handle):
        raise CannotHonour("its experts' weights")
    y = weight.operand.product(x, module.is_transposed, experts)
    return y + getattr(module, f"{name}_bias")[experts.flatten()] if module.has_bias else y


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    chosen = top_k_index.reshape(-1, 1)
    if module.has_gate:
        inner = module._apply_gate(_project(module, "gate_up_proj", hidden_states, top_k_index))
    else:
        inner = module.act_fn(_project(module, "up_proj", hidden_states, top_k_index))
    outputs = _project(module, "down_proj", inner, chosen)
    if getattr(module, "has_post_expert_norm", False):
        outputs = module._apply_post_expert_norm(outputs, chosen.flatten())
    return (outputs.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1)
