"""Refuses, from its config alone, a quantized checkpoint that no engine here could serve."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, ClassVar

import torch

from manymodal.config.settings import ModelEntry
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.families.chat import Family
from manymodal.weights.formats.file import TensorInfo
from manymodal.weights.formats.quantized.files import QuantizedFiles
from manymodal.weights.formats.quantized.module import Unreadable


class _NoMatrices:
    """A reader judges the config when it is shown any tensor."""

    tensors: ClassVar[Mapping[str, TensorInfo]] = {"norm.bias": TensorInfo((1,), 4, torch.float32)}

    def read(self, name: str) -> torch.Tensor:
        return torch.zeros(1)


def _unreadable(config: Mapping[str, Any]) -> str | None:
    try:
        QuantizedFiles([_NoMatrices()], config)
    except Unreadable as kind:
        return str(kind)
    return None


def check_format_is_known(checkpoint: Checkpoint) -> None:
    """For a download that may be served on another machine, with other packages and devices."""
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING  # late, since it imports every quantizer

    config = checkpoint.config.get("quantization_config") or {}
    method = config.get("quant_method", "bitsandbytes")
    if method not in ("bitsandbytes", *AUTO_QUANTIZER_MAPPING) and _unreadable(config) and not find_spec("vllm"):
        raise LoadError(f"No engine that is installed supports {method} weights.")


def without_needless_flag(checkpoint: Checkpoint, entry: ModelEntry) -> ModelEntry:
    """`--quantization awq` on an AWQ checkpoint, as vLLM's users write it, asks for nothing."""
    config = checkpoint.config.get("quantization_config") or {}
    is_needless = entry.quantization and entry.quantization == config.get("quant_method") and not _unreadable(config)
    return entry.model_copy(update={"quantization": None}) if is_needless else entry


def check_quantization(family: Family, entry: ModelEntry, device: torch.device) -> None:
    if family.checkpoint.gguf or not (config := family.checkpoint.config.get("quantization_config")):
        return
    engine, suits_vllm = entry.engine, device.type == "cuda" or entry.tensor_parallel_size > 1 or entry.quantization
    if engine == "vllm" or (engine == "auto" and suits_vllm and family.runs_on_vllm and find_spec("vllm")):
        return  # it knows too many formats, in too many ways, to be asked beforehand
    if not (kind := _unreadable(config)) and engine != "reference":
        if family.own_architecture() or family.transformers_architecture():
            return
        kind = f"the {family.checkpoint.model_type} architecture with {config['quant_method']} weights"
    kind = kind or f"{config['quant_method']} weights"
    if engine == "batched":
        raise LoadError(f"The batched engine does not support {kind}. Use --engine auto or reference.")
    if obstacle := obstacle_to_transformers(config, device):
        lack = "" if engine == "reference" else f"The batched engine does not support {kind}. "
        raise LoadError(f"{lack}The reference engine cannot load {'it' if lack else kind}: {obstacle}")


def obstacle_to_transformers(config: Mapping[str, Any], device: torch.device) -> str | None:
    """It would take the codes of a format that it does not know for weights."""
    from transformers.quantizers import AutoHfQuantizer  # late, since it imports every quantizer

    try:
        quantizer = AutoHfQuantizer.from_config(dict(config), pre_quantized=True)
        quantizer.validate_environment(device_map={"": device}, weights_only=True)
    except (ImportError, ValueError, RuntimeError) as error:
        return f"{str(error).partition(' - supported types')[0].rstrip('. ')}."
    return None
