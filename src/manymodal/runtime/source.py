"""The steps from a model's entry to its running engine. Each blocks, and fails with one clear message."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from manymodal.core.errors import InsufficientMemory, LoadError
from manymodal.families.base import Description, Family, FamilyOptions
from manymodal.families.registry import family_for, specialist_for
from manymodal.families.specialist import AnyFamily, Specialist
from manymodal.media.fetch import FetchPolicy
from manymodal.nn.weights import Weights
from manymodal.runtime import hardware
from manymodal.runtime.engine_choice import EngineChoice, choose_engine
from manymodal.runtime.engine_loading import EngineLoader
from manymodal.runtime.footprint import Footprint, gpu_workspace, measure, weight_bytes
from manymodal.runtime.hub import Origin
from manymodal.runtime.served import AnyModel, ServedModel, ServedSpecialist
from manymodal.runtime.settings import ModelEntry, Settings
from manymodal.runtime.specialists import loader_for
from manymodal.runtime.units import show_size

log = logging.getLogger(__name__)

# A load chooses its GPUs by what is free, so it must not start while another has yet to take its share.
_PLACING_ON_GPUS = threading.Lock()


class ModelSource:
    def __init__(self, entry: ModelEntry, settings: Settings) -> None:
        self.entry = entry = settings.completed(entry)
        self._origin = Origin(entry.model, entry.hub, entry.revision, settings.hf_token, settings.offline)
        self._settings = settings

    def describe(self) -> Description:
        """From the config alone."""
        with self._explained():
            checkpoint = self._origin.locate(config_only=True)
            return (specialist_for(checkpoint) or family_for(checkpoint)).describe(checkpoint, self.entry.max_model_len)

    def version(self) -> object:
        """Changes when the files in the model's folder do."""
        try:
            return (folder := self._origin.folder) and {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}
        except OSError:
            return None

    def load_family(self) -> AnyFamily:
        entry, settings = self.entry, self._settings
        with self._explained():
            checkpoint = self._origin.locate()
            if specialist := specialist_for(checkpoint):
                return specialist(checkpoint, FamilyOptions(entry.max_model_len))
            policy = FetchPolicy(settings.allow_private_media, settings.allowed_local_media_path)
            sampling = entry.sampling.model_dump(exclude_none=True)
            family = family_for(checkpoint)(
                checkpoint, FamilyOptions(entry.max_model_len, policy, entry.options, sampling)
            )
            family.constraints.prepare()  # now, rather than beside the model's own streams
            return family

    def measure(self, family: AnyFamily) -> Footprint:
        """Downloads the weights, if need be."""
        checkpoint = family.checkpoint
        with self._explained():
            device = hardware.choose_device(self.entry.device)
            if self.entry.engine == "vllm" and isinstance(
                family, Family
            ):  # refused, if it will be, before the download
                choose_engine(family, self.entry, device)
            self._origin.fetch_weights(checkpoint)
            if not checkpoint.has_safetensors and not any(checkpoint.folder.glob("pytorch_model*.bin")):
                raise LoadError(f"{checkpoint.folder} has no weights: {checkpoint.weight_files()[0]} is missing.")
            if not isinstance(family, Family):
                return loader_for(family, self.entry, self._settings, device).measure()
            engine = self._engine(family, device).name
            return measure(family, self.entry, self._settings, device, self._dtype(family, device), engine)

    def load(self, family: AnyFamily, footprint: Footprint) -> AnyModel:
        name, device = self.entry.served_name, torch.device(footprint.device)
        with self._explained():
            if footprint.weights > (free := hardware.free_memory(device)):
                raise InsufficientMemory(
                    f"{name} has {show_size(footprint.weights)} of weights, but only {show_size(free)} is free on "
                    f"{device} just now. Free some memory, or lower --memory-budget so that other models make way."
                )
            if not isinstance(family, Family):
                return self._load_specialist(family, footprint, device)
            engine, lack = self._engine(family, device)
            if lack:
                log.warning("%s goes to the reference engine: the batched one does not support %s.", name, lack)
            loader = EngineLoader(family, self.entry, self._settings, footprint, self._dtype(family, device))
            with _PLACING_ON_GPUS if device.type == "cuda" else nullcontext():
                model = ServedModel(name, family, loader.load(engine))
            hardware.release_memory()  # the copies that reading and packing made
            return model

    def _load_specialist(self, family: Specialist[Any, Any], footprint: Footprint, device: torch.device) -> AnyModel:
        with _PLACING_ON_GPUS if device.type == "cuda" else nullcontext():
            engine = loader_for(family, self.entry, self._settings, device).load(footprint)
        hardware.release_memory()
        return ServedSpecialist(self.entry.served_name, family, engine)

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

    def _engine(self, family: Family, device: torch.device) -> EngineChoice:
        if device.type != "cuda":
            return choose_engine(family, self.entry, device)
        room = hardware.default_budgets(device, self._settings.gpu_memory_utilization)[0]
        rest, layers = weight_bytes(family, self._dtype(family, device), self.entry.quantization)
        return choose_engine(family, self.entry, device, fits_one_gpu=rest + sum(layers) + gpu_workspace(room) < room)

    def _dtype(self, family: Family, device: torch.device) -> torch.dtype:
        stored = getattr(family.config, "dtype", None)
        if family.checkpoint.has_safetensors and "quantization_config" not in family.checkpoint.config:
            stored = Weights(family.checkpoint).stored_dtype()  # some configs do not say, and some are wrong
        return hardware.choose_dtype(self.entry.dtype, stored, device)


def load_model(entry: ModelEntry, settings: Settings) -> AnyModel:
    source = ModelSource(entry, settings)
    family = source.load_family()
    return source.load(family, source.measure(family))
