"""Chooses a model's engine, and says what to do when the one that was asked for cannot serve it."""

from importlib.util import find_spec
from typing import NamedTuple

import torch

from manymodal.backends.choose import PORTABLE_INSTEAD_OF
from manymodal.config.settings import ModelEntry
from manymodal.core.errors import LoadError
from manymodal.families.chat import Family
from manymodal.layers.model import Architecture
from manymodal.weights.store import Weights

_ONLY_IN_VLLM = ("awq", "gptq", "fp8")


class EngineChoice(NamedTuple):
    name: str
    batched_lacks: str | None = None  # why `auto` fell back to `reference`
    architecture: Architecture | None = None  # for `batched`


def _flag_that_needs_vllm(entry: ModelEntry) -> str | None:
    if entry.tensor_parallel_size > 1:
        return "--tensor-parallel-size"
    return f"--quantization {entry.quantization}" if entry.quantization in _ONLY_IN_VLLM else None


def check_flags(family: Family, entry: ModelEntry, device: torch.device) -> None:
    """Refuses those that no engine here could honour for this checkpoint. It needs no weights."""
    checkpoint, flag = family.checkpoint, _flag_that_needs_vllm(entry)
    if checkpoint.gguf and flag:
        raise LoadError(f"{flag} needs the vllm engine, which is not given GGUF files. Leave that flag out.")
    if entry.quantization not in (None, *_ONLY_IN_VLLM) and "quantization_config" in checkpoint.config:
        raise LoadError("The checkpoint is quantized already. Leave --quantization out.")
    if entry.draft_model and not entry.speculation:
        raise LoadError("A draft model is for speculation, which --no-speculation turns off. Leave one of them out.")
    if flag or entry.engine == "vllm":
        choose_engine(family, entry, device)


def choose_engine(
    family: Family, entry: ModelEntry, device: torch.device, *, fits_one_gpu: bool = True
) -> EngineChoice:
    vllm_only = _flag_that_needs_vllm(entry)
    if entry.engine == "vllm" or (entry.engine == "auto" and (vllm_only or (device.type == "cuda" and fits_one_gpu))):
        if (obstacle := _obstacle_to_vllm(family, entry, device)) is None:
            return EngineChoice("vllm")
        if entry.engine == "vllm":
            raise LoadError(f"{obstacle}, or use --engine auto.")
        if vllm_only:
            raise LoadError(f"{vllm_only} needs the vllm engine. {obstacle}, or leave that flag out.")
    if vllm_only:
        raise LoadError(f"{vllm_only} needs --engine vllm. The others spread layers over GPUs by themselves.")
    if device.type not in ("cpu", "cuda"):
        _refuse_our_quantization(entry, f"runs on a CPU or an NVIDIA GPU, not on {device}")
    if entry.engine == "reference":
        _refuse_what_needs_batched(entry, "needs the batched engine")
        return EngineChoice("reference")

    if not isinstance(found := batched_architecture(family, entry, device), str):
        return EngineChoice("batched", architecture=found)
    _refuse_what_needs_batched(entry, f"needs the batched engine, which does not support {found}")
    if family.auto_model_class is None:
        raise LoadError(f"The batched engine does not support {found}, and no other engine runs this family.")
    if entry.engine == "batched":
        raise LoadError(f"The batched engine does not support {found}. Use --engine auto or reference.")
    return EngineChoice("reference", found)


def _refuse_what_needs_batched(entry: ModelEntry, because: str) -> None:
    _refuse_our_quantization(entry, because)
    if entry.kv_cache_dtype == "int8":
        raise LoadError(f"--kv-cache-dtype int8 {because}. Leave that flag out.")
    if entry.draft_model:
        raise LoadError(f"A draft model {because}. Leave the draft model out.")
    if entry.adapters:
        raise LoadError(f"An adapter {because}. Leave the adapters out, or merge one into the weights.")


def _refuse_our_quantization(entry: ModelEntry, because: str) -> None:
    if instead := PORTABLE_INSTEAD_OF.get(entry.quantization or ""):
        raise LoadError(f"--quantization {entry.quantization} {because}. Use {instead} instead.")


def batched_architecture(family: Family, entry: ModelEntry, device: torch.device) -> Architecture | str:
    """Our own layers where they serve, and otherwise transformers'. Or what the batched engine lacks."""
    if "quantization_config" in family.checkpoint.config:
        if device.type not in ("cpu", "cuda"):
            return f"quantized weights on {device.type}"
        if kind := Weights.of(family.checkpoint).unreadable:
            return kind
    if missing := family.missing_encoder_feature():
        return missing
    lack = f"the {family.checkpoint.model_type} architecture as transformers has it"
    if entry.model_impl == "auto" and (own := family.own_architecture()):
        if not (missing := own.missing_feature()):
            return own
        lack = missing
    if not (adopted := family.transformers_architecture()):
        return lack
    return adopted.missing_feature() or adopted


def _obstacle_to_vllm(family: Family, entry: ModelEntry, device: torch.device) -> str | None:
    """A sentence that ends in advice, less its full stop."""
    if entry.kv_cache_dtype == "int8":
        return "The vllm engine has no int8 cache. Leave --kv-cache-dtype out"
    if entry.draft_model:
        return "The vllm engine is not given a draft model. Leave it out"
    if entry.adapters:
        return "The vllm engine is not given adapters. Leave them out"
    if (family.checkpoint.config.get("quantization_config") or {}).get("quant_method") == "gguf":
        return "The vllm engine cannot be given a GGUF file. Choose the model's safetensors"
    if find_spec("vllm") is None:
        return "vLLM is not installed. Install manymodal with its extra, as in: pip install '.[vllm]'"
    if entry.quantization and entry.quantization not in _ONLY_IN_VLLM:
        return f"The vllm engine does not take {entry.quantization}. Choose one of {', '.join(_ONLY_IN_VLLM)}"
    if device.index:
        return "vLLM takes the first GPUs that it sees. Choose them with CUDA_VISIBLE_DEVICES"
    if not family.runs_on_vllm:
        return "The vllm engine cannot be given this family's prompts. Choose another model"
    from vllm import ModelRegistry

    architectures = family.checkpoint.config.get("architectures") or [family.checkpoint.model_type]
    if set(architectures).isdisjoint(ModelRegistry.get_supported_archs()):
        return f"This vLLM does not know {architectures[0]}. Try another version of it"
    return None
