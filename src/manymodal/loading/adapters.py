"""Reads an adapter that requests choose, and that runs beside its base."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from manymodal.core.adapter import Adapter
from manymodal.core.errors import LoadError
from manymodal.weights.lora.names import HEAD, common_name, is_embedding
from manymodal.weights.lora.tensors import Lora
from manymodal.weights.store import Weights

_NOT_BESIDE_A_BASE = "That cannot run beside the base. Serve the adapter as a model of its own, which merges it."


def read_adapter(name: str, folder: Path, base_weights: Callable[[], Weights]) -> Adapter:
    lora = Lora.read(folder)
    if saved := lora.config.modules_to_save:
        raise LoadError(f"It replaces {', '.join(saved)} whole (modules_to_save). {_NOT_BESIDE_A_BASE}")
    if embeddings := [module for module, factors in lora.factors.items() if factors.is_embedding]:
        raise LoadError(f"It changes the embedding {embeddings[0]}. {_NOT_BESIDE_A_BASE}")
    if lora.whole:  # PEFT saves a copy of a head that has factors, whether or not it changed
        weights = base_weights()
        for tensor, values in lora.whole.items():
            if not _is_copy(tensor, values, weights):
                kind = "trained bias" if tensor.endswith(".bias") else "tensor"
                raise LoadError(f"It holds the {kind} {tensor}, which is not the base's. {_NOT_BESIDE_A_BASE}")
    halves = [half for factors in lora.factors.values() for half in (factors.down, factors.up)]
    # As it was read, and again as the kernels hold it.
    size = sum(half.nbytes + half.numel() * torch.float32.itemsize for half in halves)
    return Adapter(name, lora.digest(), size, lora.factors)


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
