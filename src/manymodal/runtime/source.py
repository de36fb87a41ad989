"""The steps from a model's entry to its running engine. Each blocks, and fails with one clear message."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from tqdm import tqdm

from manymodal.core.engine import Engine
from manymodal.core.errors import InsufficientMemory, LoadError
from manymodal.engines.batched.engine import BatchedEngine
from manymodal.engines.batched.scheduler import StepLimits
from manymodal.engines.reference import ReferenceEngine
from manymodal.families.base import Description, Family, FamilyOptions
from manymodal.families.registry import family_for
from manymodal.kernels.choose import choose_kernels
from manymodal.kernels.interface import BLOCK_TOKENS
from manymodal.kernels.plain import PlainKernels
from manymodal.media.fetch import FetchPolicy
from manymodal.nn.weights import Weights
from manymodal.runtime import hardware, hub
from manymodal.runtime.footprint import Footprint, measure
from manymodal.runtime.served import ServedModel
from manymodal.runtime.settings import ModelEntry, Settings
from manymodal.runtime.units import show_size

log = logging.getLogger(__name__)


class ModelSource:
    def __init__(self, entry: ModelEntry, settings: Settings) -> None:
        self.entry = settings.completed(entry)
        self._settings = settings

    def describe(self) -> Description:
        """From the config alone."""
        with self._explained():
            checkpoint = hub.locate(self.entry.model, config_only=True)
            return family_for(checkpoint).describe(checkpoint, self.entry.max_model_len)

    def version(self) -> object:
        """Changes when the files in the model's folder do."""
        try:
            return {path.name: path.stat().st_mtime_ns for path in Path(self.entry.model).expanduser().iterdir()}
        except OSError:
            return None

    def load_family(self) -> Family:
        entry, settings = self.entry, self._settings
        with self._explained():
            checkpoint = hub.locate(entry.model)
            policy = FetchPolicy(settings.allow_private_media, settings.allowed_local_media_path)
            sampling = entry.sampling.model_dump(exclude_none=True)
            family = family_for(checkpoint)(
                checkpoint, FamilyOptions(entry.max_model_len, policy, entry.options, sampling)
            )
            family.constraints.prepare()  # now, rather than beside the model's own streams
            return family

    def measure(self, family: Family) -> Footprint:
        """Downloads the weights, if need be."""
        checkpoint = family.checkpoint
        with self._explained():
            device = hardware.choose_device(self.entry.device)
            hub.fetch_weights(self.entry.model, checkpoint)
            if not checkpoint.has_safetensors and not any(checkpoint.folder.glob("pytorch_model*.bin")):
                raise LoadError(f"{checkpoint.folder} has no weights: {checkpoint.weight_files()[0]} is missing.")
            dtype, batched = self._dtype(family, device), self._obstacle_to_batching(family) is None
            return measure(family, self.entry, self._settings, device, dtype, batched=batched)

    def load(self, family: Family, footprint: Footprint) -> ServedModel:
        name, device = self.entry.served_name, torch.device(footprint.device)
        with self._explained():
            if footprint.weights > (free := hardware.free_memory(device)):
                raise InsufficientMemory(
                    f"{name} has {show_size(footprint.weights)} of weights, but only {show_size(free)} is free on "
                    f"{device} just now. Free some memory, or lower --memory-budget so that other models make way."
                )
            if (obstacle := self._obstacle_to_batching(family)) is None:
                return ServedModel(name, family, self._batched(family, device, footprint.cache))
            if self.entry.engine == "auto":
                log.warning("%s goes to the reference engine: the batched one does not support %s.", name, obstacle)
            return ServedModel(name, family, self._reference(family, device))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InsufficientMemory:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
            kind = InsufficientMemory if hardware.is_out_of_memory(error) else LoadError
            raise kind(f"Cannot load {self.entry.model}. {' '.join(reason.split())}") from error

    def _dtype(self, family: Family, device: torch.device) -> torch.dtype:
        stored = getattr(family.config, "dtype", None)
        if family.checkpoint.has_safetensors:  # some configs do not say, and some are wrong
            stored = Weights(family.checkpoint).stored_dtype()
        return hardware.choose_dtype(self.entry.dtype, stored, device)

    def _obstacle_to_batching(self, family: Family) -> str | None:
        """Raises if no other engine will do."""
        if self.entry.engine == "reference":
            return "--engine reference"
        missing = family.missing_batched_feature()
        if "quantization_config" in family.checkpoint.config:
            missing = "quantized weights"
        elif not family.checkpoint.has_safetensors:
            missing = "weights in another format than safetensors"
        if missing and family.auto_model_class is None:
            raise LoadError(f"The batched engine does not support {missing}, and no other engine runs this family.")
        if missing and self.entry.engine == "batched":
            raise LoadError(f"The batched engine does not support {missing}. Use --engine auto or reference.")
        return missing

    def _reference(self, family: Family, device: torch.device) -> Engine:
        dtype = self._dtype(family, device)
        return ReferenceEngine(
            family.load_reference(device, dtype),
            family.reference_media_inputs,
            PlainKernels(device, dtype),
            context_length=family.context_length,
            stall_timeout=self.entry.stall_timeout,
        )

    def _batched(self, family: Family, device: torch.device, cache_bytes: int) -> Engine:
        entry, checkpoint, name = self.entry, family.checkpoint, self.entry.served_name
        kernels = choose_kernels(device, self._dtype(family, device), entry.kernels)
        size = sum((checkpoint.folder / file).stat().st_size for file in checkpoint.weight_files())
        quiet = self._settings.log_format == "json"
        with tqdm(desc=f"Loading {name}", total=size, unit="B", unit_scale=True, disable=quiet) as progress:
            model = family.load_batched(Weights(checkpoint, progress.update), kernels)
            progress.update(size - progress.n)

        blocks = cache_bytes // model.decoder.bytes_per_block
        if (capacity := blocks * BLOCK_TOKENS) < family.context_length:
            if entry.max_model_len or not capacity:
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
            limits=StepLimits(entry.max_num_seqs, *prefill),
            context_length=family.context_length,
            stall_timeout=entry.stall_timeout,
        )


def load_model(entry: ModelEntry, settings: Settings) -> ServedModel:
    source = ModelSource(entry, settings)
    family = source.load_family()
    return source.load(family, source.measure(family))
