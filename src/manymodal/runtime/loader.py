"""Loads one model: its family, its weights, and the engine that suits it."""

import logging

import torch
from tqdm import tqdm

from manymodal.core.engine import Engine
from manymodal.core.errors import LoadError
from manymodal.engines.batched.engine import BatchedEngine
from manymodal.engines.batched.scheduler import StepLimits
from manymodal.engines.batched.sequence import blocks_for
from manymodal.engines.reference import ReferenceEngine
from manymodal.families.base import Family, FamilyOptions
from manymodal.families.registry import family_for
from manymodal.kernels.choose import choose_kernels
from manymodal.kernels.interface import BLOCK_TOKENS
from manymodal.kernels.plain import PlainKernels
from manymodal.media.fetch import FetchPolicy
from manymodal.nn.decoder import Decoder
from manymodal.nn.weights import Weights
from manymodal.runtime import hardware, hub
from manymodal.runtime.served import ServedModel
from manymodal.runtime.settings import ModelEntry, Settings

log = logging.getLogger(__name__)

_CACHE_SHARE_OF_FREE_MEMORY = 0.5


def load_model(entry: ModelEntry, settings: Settings) -> ServedModel:
    try:
        device = hardware.choose_device(settings.device)
        checkpoint = hub.locate(entry.model)
        policy = FetchPolicy(settings.allow_private_media, settings.allowed_local_media_path)
        options = FamilyOptions(settings.max_model_len, policy, settings.model_options | entry.options)
        family = family_for(checkpoint)(checkpoint, options)
        family.constraints.prepare()
        hub.fetch_weights(entry.model, checkpoint)
        engine = _load_engine(entry.served_name, family, device, settings)
    except Exception as error:
        log.debug("Loading failed.", exc_info=True)
        reason = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
        raise LoadError(f"Cannot load {entry.model}. {' '.join(reason.split())}") from error
    return ServedModel(entry.served_name, family, engine, settings.max_num_queued_reqs)


def _missing_batched_feature(family: Family) -> str | None:
    if "quantization_config" in family.checkpoint.config:
        return "quantized weights"
    if not family.checkpoint.has_safetensors:
        return "weights in another format than safetensors"
    return family.missing_batched_feature()


def _stored_dtype(family: Family) -> torch.dtype | None:
    if family.checkpoint.has_safetensors:  # some configs do not say, and some are wrong
        return Weights(family.checkpoint).stored_dtype()
    return getattr(family.config, "dtype", None)


def _load_engine(name: str, family: Family, device: torch.device, settings: Settings) -> Engine:
    if not family.checkpoint.has_safetensors and not any(family.checkpoint.folder.glob("pytorch_model*.bin")):
        raise LoadError(f"{family.checkpoint.folder} has no weights: {family.checkpoint.weight_files()[0]} is missing.")
    dtype = hardware.choose_dtype(settings.dtype, _stored_dtype(family), device)
    if settings.engine != "reference":
        missing = _missing_batched_feature(family)
        if missing is None:
            return _load_batched(name, family, device, dtype, settings)
        if family.auto_model_class is None:
            raise LoadError(f"The batched engine does not support {missing}, and no other engine runs this family.")
        if settings.engine == "batched":
            raise LoadError(f"The batched engine does not support {missing}. Use --engine auto or reference.")
        log.warning("%s goes to the reference engine: the batched one does not support %s.", name, missing)
    return ReferenceEngine(
        family.load_reference(device, dtype),
        family.reference_media_inputs,
        PlainKernels(device, dtype),
        context_length=family.context_length,
        stall_timeout=settings.stall_timeout,
    )


def _load_batched(name: str, family: Family, device: torch.device, dtype: torch.dtype, settings: Settings) -> Engine:
    checkpoint = family.checkpoint
    kernels = choose_kernels(device, dtype, settings.kernels)
    size = sum(path.stat().st_size for file in checkpoint.weight_files() if (path := checkpoint.folder / file).exists())
    with tqdm(desc=f"Loading {name}", total=size, unit="B", unit_scale=True) as progress:
        model = family.load_batched(Weights(checkpoint, progress.update), kernels)
        progress.update(size - progress.n)

    blocks = _cache_blocks(model.decoder, family.context_length, settings)
    if (capacity := blocks * BLOCK_TOKENS) < family.context_length:
        if settings.max_model_len or not capacity:
            raise LoadError(
                f"The KV cache holds {capacity} tokens, less than the context of {family.context_length}. "
                "Raise --kv-cache-memory-bytes or lower --max-model-len."
            )
        log.warning("%s: the context is limited to the %d tokens that its KV cache holds.", name, capacity)
        family.context_length = capacity
    # On a CPU the products are at full speed by about a hundred rows, and more only make streams wait.
    prefill = (256, 128) if device.type == "cpu" else (4096, 2048)
    return BatchedEngine(
        model,
        cache_blocks=blocks,
        limits=StepLimits(settings.max_num_seqs, *prefill),
        context_length=family.context_length,
        stall_timeout=settings.stall_timeout,
    )


def _cache_blocks(decoder: Decoder, context_length: int, settings: Settings) -> int:
    if settings.kv_cache_memory_bytes:
        return settings.kv_cache_memory_bytes // decoder.bytes_per_block
    # Untouched caches still count as free memory, so the models divide one share between them.
    share = hardware.free_memory(decoder.kernels.device) * _CACHE_SHARE_OF_FREE_MEMORY / max(1, len(settings.models))
    return min(int(share) // decoder.bytes_per_block, settings.max_num_seqs * blocks_for(context_length))
