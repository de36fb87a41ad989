"""Reads an adapter that requests choose, and that runs beside its base."""

import logging
from collections.abc import Callable
from pathlib import PurePath

import torch
from torch import Tensor

from manymodal.core.adapter import Adapter
from manymodal.core.errors import LoadError
from manymodal.weights.lora import SERVE_IT_ALONE
from manymodal.weights.lora.names import HEAD, common_name, is_embedding, misfit
from manymodal.weights.lora.tensors import Factors, Lora
from manymodal.weights.roles import is_in_encoder
from manymodal.weights.store import Weights

log = logging.getLogger(__name__)


def adapter_of(name: str, lora: Lora, on_disk: Weights | None, fetch_weights: Callable[[], Weights]) -> Adapter:
    """The base's weights are `on_disk` or can be fetched. Without them, a misfit shows when it is attached."""
    if saved := lora.config.modules_to_save:
        raise _cannot_run_beside(f"replaces {', '.join(saved)} whole (modules_to_save)")
    modules = {
        module: factors
        for module, factors in lora.factors.items()
        if not (is_in_encoder(module) and factors.changes_nothing)
    }
    for module, factors in modules.items():
        if part := _part_without_adapters(module, factors):
            raise _cannot_run_beside(f"changes {part} ({module})")
    if on_disk and not on_disk.unreadable:
        _check_shapes(modules, on_disk)
    if lora.whole:  # PEFT saves a copy of a head that has factors, whether or not it changed
        weights = on_disk or fetch_weights()
        for tensor, values in lora.whole.items():
            if not _is_copy(tensor, values, weights):
                kind = "a trained bias" if tensor.endswith(".bias") else "a trained or resized tensor"
                raise _cannot_run_beside(f"holds {kind} ({tensor})")
    halves = [half for factors in modules.values() for half in (factors.down, factors.up)]
    # As it was read, and again as the kernels hold it.
    size = sum(half.nbytes + half.numel() * torch.float32.itemsize for half in halves)
    return Adapter(name, lora.digest() + name.encode(errors="surrogatepass"), size, modules)


def warn_of_another_base(name: str, lora: Lora, model: str) -> None:
    """Only a warning, since a copy or a quantized form of the same weights has another name."""
    trained_on = lora.config.base_model_name_or_path
    if trained_on and PurePath(trained_on).name.lower() not in model.lower():
        log.warning("The adapter %s was trained on %s, and runs on %s.", name, trained_on, model)


def _cannot_run_beside(what_it_does: str) -> LoadError:
    return LoadError(f"It {what_it_does}, so it cannot run beside its base. {SERVE_IT_ALONE}")


def _part_without_adapters(module: str, factors: Factors) -> str | None:
    if factors.is_embedding:
        return "the embedding"
    if is_in_encoder(module):
        return "a vision or audio tower"
    return "stacked experts" if ".experts." in module else None


def _check_shapes(modules: dict[str, Factors], weights: Weights) -> None:
    shapes = {common_name(name): info.shape for name, info in weights.stored.items()}
    for module, factors in modules.items():
        shape = shapes.get(common_name(f"{module}.weight"))
        may_be_tied = shape is None and common_name(module) == HEAD
        if not may_be_tied and shape not in (factors.shape, factors.shape[::-1]):  # GPT-2 stores them transposed
            raise misfit(module, factors.shape, shape)


def _is_copy(name: str, values: Tensor, weights: Weights) -> bool:
    stored = {common_name(tensor): tensor for tensor, info in weights.stored.items() if info.shape == values.shape}
    original = stored.get(common_name(name))
    if not original and common_name(name) == f"{HEAD}.weight":
        original = next((tensor for tensor in stored.values() if is_embedding(tensor.removesuffix(".weight"))), None)
    if not original:
        return False
    base = weights.reader(original, *values.shape)()
    if weights.stored[original].coding:  # training cannot have moved a layer that has factors, but rounding has
        return bool((base - values).norm() < 0.2 * values.float().norm())
    return base.to(values.dtype).equal(values) or values.to(base.dtype).equal(base)
