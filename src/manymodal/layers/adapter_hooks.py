"""Applies a checkpoint's own adapter to transformers' modules, whose weights may be quantized in any way."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from manymodal.core.errors import LoadError
from manymodal.weights.lora.names import common_name, misfit
from manymodal.weights.lora.tensors import Factors, Lora


def apply_adapter(model: nn.Module, folder: Path) -> set[str]:
    """Gives the names of the tensors that it replaced whole."""
    lora = Lora.read(folder)
    modules = {common_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    try:
        for name, values in lora.whole.items():
            owner, _, attribute = common_name(name).rpartition(".")
            _replace(modules.get(owner), attribute, name, values)
        for name, factors in lora.factors.items():
            _add(modules.get(common_name(name)), name, factors)
    except LoadError as error:
        raise LoadError(f"Its adapter does not fit. {error}") from None
    replaced = set(map(common_name, lora.whole))
    return {name for name in model.state_dict() if common_name(name) in replaced}


def _replace(module: nn.Module | None, attribute: str, name: str, values: Tensor) -> None:
    old = getattr(module, attribute, None)
    if not isinstance(old, Tensor) or old.shape != values.shape:
        raise misfit(name, values.shape, old.shape if isinstance(old, Tensor) else None)
    if not old.is_floating_point() or old.is_meta:
        raise LoadError(f"It replaces {name}, which is quantized or is not in memory.")
    # A new parameter, so that a tied one stays as it was.
    setattr(module, attribute, nn.Parameter(values.to(old), False) if isinstance(old, nn.Parameter) else values.to(old))


def _shape(module: Any) -> tuple[int, int] | None:
    if isinstance(module, nn.Embedding):
        return module.embedding_dim, module.num_embeddings
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    return (module.out_features, module.in_features) if hasattr(module, "out_features") else None


def _add(module: nn.Module | None, name: str, factors: Factors) -> None:
    if module is None or _shape(module) != factors.shape:
        raise misfit(name, factors.shape, _shape(module))
    device = next(iter(module.state_dict().values())).device
    device = factors.down.device if device.type == "meta" else device
    module.register_forward_hook(partial(_adapted, factors.down.float().to(device), factors.scaled_up().to(device)))


def _adapted(down: Tensor, up: Tensor, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    x = inputs[0].to(down.device)
    if isinstance(module, nn.Embedding):
        update = down.T[x] @ up.T * float(getattr(module, "embed_scale", 1))
    else:
        update = x.float() @ down.T @ up.T
    return (output + update.to(output.device)).to(output.dtype)
