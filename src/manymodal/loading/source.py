"""The steps from a model's entry to its running engine. Each blocks, and fails with one clear message."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch

from manymodal.config.settings import ModelEntry, Settings
from manymodal.config.units import show_size
from manymodal.core.adapter import Adapter
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.engine import Engine
from manymodal.core.errors import InsufficientMemory, LoadError
from manymodal.core.tasks import Task
from manymodal.families.base import AnyFamily, Description, FamilyOptions
from manymodal.families.chat import Family
from manymodal.families.registry import family_for
from manymodal.loading import hardware
from manymodal.loading.adapters import adapter_of, warn_of_another_base
from manymodal.loading.chat import ChatLoader
from manymodal.loading.embedding import EmbeddingLoader
from manymodal.loading.engine_choice import check_flags
from manymodal.loading.gpu_check import check_gpu
from manymodal.loading.hub import DownloadFailed
from manymodal.loading.loader import Loader, Plan
from manymodal.loading.model_files import ModelFiles
from manymodal.loading.overlay import without_overlay_paths
from manymodal.loading.override_check import check_overrides
from manymodal.loading.quantization_check import check_quantization, without_needless_flag
from manymodal.loading.speech import SpeechLoader
from manymodal.media.fetch import FetchPolicy
from manymodal.weights.lora.tensors import Lora
from manymodal.weights.store import Weights

# By a family's main task.
_LOADERS: Mapping[Task, type[Loader[Any]]] = {
    "chat": ChatLoader,
    "transcription": SpeechLoader,
    "embedding": EmbeddingLoader,
    "rerank": EmbeddingLoader,
}
# A load chooses its GPUs by what is free, so it must not start while another has yet to take its share.
_PLACING_ON_GPUS = threading.Lock()


@dataclass(frozen=True)
class LoadedModel:
    name: str
    family: AnyFamily
    engine: Engine


class ModelSource:
    def __init__(self, entry: ModelEntry, settings: Settings) -> None:
        self.entry = entry = settings.completed(entry)
        self._files = ModelFiles(entry, settings)
        self._settings = settings

    def describe(self) -> Description:
        """From the config alone."""
        with self._explained():
            checkpoint = self._files.locate(config_only=True)
            return family_for(checkpoint).describe(checkpoint, self.entry.max_model_len)

    def is_on_disk(self, family: AnyFamily | None) -> bool:
        with self._explained():
            return self._files.is_on_disk(family.checkpoint if family else None)

    def version(self) -> object:
        """Changes when the files of a model on disk do."""
        try:
            return {path: path.stat().st_mtime_ns for path in self._files.local_files()}
        except OSError:
            return None

    def load_family(self) -> AnyFamily:
        with self._explained():
            return self._family_of(self._files.locate())

    def _family_of(self, checkpoint: Checkpoint) -> AnyFamily:
        entry, settings = self.entry, self._settings
        if checkpoint.gguf and entry.engine in ("reference", "vllm"):
            raise LoadError(f"The {entry.engine} engine is not given GGUF files. Use --engine auto or batched.")
        policy = FetchPolicy(settings.allow_private_media, settings.allowed_local_media_path)
        sampling = entry.sampling.model_dump(exclude_none=True)
        options = FamilyOptions(entry.max_model_len, policy, entry.options, sampling, entry.chat_template_kwargs)
        family = family_for(checkpoint)(checkpoint, options)
        check_overrides(family, entry)
        family.warm_up()
        return family

    def plan(self, family: AnyFamily) -> Plan:
        """Downloads the weights, if need be. If that fails, the plan is for an earlier copy, with its own family."""
        with self._explained():
            try:
                return self._plan(family)
            except DownloadFailed:
                if cached := self._files.whole_in_cache(family.checkpoint):
                    return self._plan(self._family_of(cached))
                raise

    def _plan(self, family: AnyFamily) -> Plan:
        entry = without_needless_flag(family.checkpoint, self.entry)
        device = hardware.choose_device(entry.device)
        if isinstance(family, Family):
            check_flags(family, entry, device)
            check_quantization(family, entry, device)
        elif family.tasks[0] == "transcription" and "quantization_config" in family.checkpoint.config:
            raise LoadError("Quantized speech checkpoints are not supported.")
        if entry.draft_model and not isinstance(family, Family):
            raise LoadError("Only a chat model can use a draft model. Leave it out.")
        self._files.fetch_weights(family.checkpoint)
        loader = _LOADERS[family.tasks[0]](family, entry, self._settings, device)
        return Plan(loader, loader.measure())

    def load(self, plan: Plan) -> LoadedModel:
        name, footprint, device = self.entry.served_name, plan.footprint, torch.device(plan.footprint.device)
        with self._explained():
            if footprint.weights > (free := hardware.free_memory(device)):
                raise InsufficientMemory(
                    f"{name} has {show_size(footprint.weights)} of weights, but only {show_size(free)} is free on "
                    f"{device} just now. Free some memory, or lower --memory-budget so that other models make way."
                )
            with _PLACING_ON_GPUS if device.type == "cuda" else nullcontext():
                engine = plan.loader.load(footprint)
            hardware.release_memory()  # the copies that reading and packing made
            return LoadedModel(name, plan.loader.family, engine)

    def read_adapter(self, name: str, path: str) -> Adapter:
        """From a folder or a hub. It may still be refused when it is attached."""
        with self._explained(f"the adapter {name} from {path}"):
            lora = Lora.read(self._files.fetch_adapter(path))
            warn_of_another_base(name, lora, self.entry.model)
            return adapter_of(name, lora, self._weights_on_disk(), self._fetched_weights)

    def _weights_on_disk(self) -> Weights | None:
        with suppress(LoadError):  # whatever is wrong with the base is for its own load to say
            return Weights.of(self._files.locate(config_only=True))
        return None

    def _fetched_weights(self) -> Weights:
        self._files.fetch_weights(checkpoint := self._files.locate())
        return Weights.of(checkpoint)

    @contextmanager
    def _explained(self, subject: str | None = None) -> Iterator[None]:
        try:
            yield
        except InsufficientMemory:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
            reason = without_overlay_paths(reason, self.entry.model)
            kind = InsufficientMemory if hardware.is_out_of_memory(error) else LoadError
            raise kind(f"Cannot load {subject or self.entry.model}. {' '.join(reason.split())}") from error


def load_model(entry: ModelEntry, settings: Settings) -> LoadedModel:
    check_gpu([entry], settings)
    source = ModelSource(entry, settings)
    return source.load(source.plan(source.load_family()))
