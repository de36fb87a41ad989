"""Finds all that an entry names, and shows it as one checkpoint: a base and its adapter, a tokenizer, a template."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.core.model_name import expanded, found_in, split_tag
from manymodal.loading import overlay_parts
from manymodal.loading.config_overrides import overridden
from manymodal.loading.hub import Origin
from manymodal.loading.overlay import Overlay
from manymodal.prompting.given_template import read_given_templates, template_file
from manymodal.weights.lora import CONFIG_FILE, WEIGHT_FILES
from manymodal.weights.lora.config import LoraConfig


@contextmanager
def about(subject: str) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise type(error)(f"{subject} cannot be loaded. {error}") from error


def _has_adapter(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file()


def _has_base(folder: Path) -> bool:
    return any((folder / name).is_file() for name in Checkpoint(folder).stored_weight_files())


def _implied_by(adapter: Path, base: Checkpoint, config_only: bool) -> dict[str, Any]:
    """The config of the model that it was trained in, where that was not its base as saved."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS

    from manymodal.weights.lora.tensors import Lora  # late, since these bring in torch

    implied = {} if config_only else Lora.read(adapter).config_changes()
    if LoraConfig.read(adapter).task_type == "SEQ_CLS" and base.model_type in CLASSIFIERS:
        implied["architectures"] = [CLASSIFIERS[base.model_type]]
    return implied


def _fetch_adapter(origin: Origin) -> Path:
    if origin.folder:
        return origin.folder
    if expanded(origin.model).is_file():
        raise LoadError(f"It is a file. Name the folder that holds {CONFIG_FILE}.")
    for name in WEIGHT_FILES:
        folder = origin.download_files([CONFIG_FILE, name])
        if (folder / name).is_file():
            break
    return folder


class ModelFiles:
    def __init__(self, entry: ModelEntry, settings: Settings) -> None:
        self._entry = entry
        self._origin = Origin(entry.model, entry.hub, entry.revision, settings.hf_token, settings.offline)

    def locate(self, *, config_only: bool = False) -> Checkpoint:
        """With all but the base's weights, so that it can be refused before those are fetched."""
        checkpoint = self._origin.locate(config_only=config_only)
        if not (adapter := self._adapter_in(checkpoint)):
            return self._assembled(checkpoint, None, config_only)
        if (origin := self._base_of(adapter)) != self._origin:
            with about(f"It is an adapter for {origin.model}, which"):
                checkpoint = origin.locate(config_only=config_only)
                if _has_adapter(checkpoint.folder):
                    raise LoadError("That is an adapter too. Merge it into its own base first.")
        if not (config_only or self._origin.folder):  # held to the commit that its config came from
            at = adapter.name if self._origin.hub == "huggingface" else self._origin.revision
            _fetch_adapter(replace(self._origin, revision=at))
        return self._assembled(checkpoint, adapter, config_only)

    def fetch_weights(self, checkpoint: Checkpoint) -> None:
        if not isinstance(checkpoint, Overlay):
            return self._origin.fetch_weights(checkpoint)
        origin = self._base_of(checkpoint.adapter) if checkpoint.adapter else self._origin
        origin.fetch_weights(checkpoint.base)
        return checkpoint.refresh()

    def whole_in_cache(self, located: Checkpoint) -> Checkpoint | None:
        """An earlier copy of the base, for when its weights cannot be downloaded."""
        cached = (self._base_of(located.adapter) if located.adapter else self._origin).whole_in_cache()
        return cached and self._assembled(cached, located.adapter or self._adapter_in(cached), config_only=False)

    def fetch_adapter(self, path: str) -> Path:
        """The folder of one that requests choose."""
        return _fetch_adapter(self._other(path))

    def is_on_disk(self, located: Checkpoint | None) -> bool:
        """Whether it is a folder or a file, or a hub's model whose weights have been downloaded."""
        if found_in(Path(), self._entry.model):
            return True
        if located and located.gguf:
            paths = [Path(file.name) for file in located.gguf.files.values()]
            return all(path.is_absolute() and path.is_file() for path in paths)
        return bool(located and all((located.folder / name).is_file() for name in located.stored_weight_files()))

    def local_files(self) -> list[Path]:
        """Those on which a model on disk may depend."""
        origins, entry = [self._origin], self._entry
        if (folder := self._origin.folder) and _has_adapter(folder):
            with suppress(LoadError):
                origins.append(self._base_of(folder))
        origins += [self._other(name) for name in (entry.tokenizer, entry.draft_model) if name]
        template = template_file(entry.chat_template) if entry.chat_template else None
        return [*(path for origin in origins for path in origin.local_files()), *filter(None, [template])]

    def _other(self, name: str, revision: str | None = None) -> Origin:
        origin = replace(self._origin, model=name, revision=None)
        return origin if origin.folder else replace(origin, revision=revision)

    def _adapter_in(self, checkpoint: Checkpoint) -> Path | None:
        folder = self._origin.folder or checkpoint.folder
        names_a_gguf_file = split_tag(self._origin.model)[1]
        return folder if _has_adapter(folder) and not names_a_gguf_file else None

    def _base_of(self, adapter: Path) -> Origin:
        """As in transformers, only a local folder's own weights outrank the base that its adapter names."""
        config = LoraConfig.read(adapter)
        name = config.base_model_name_or_path
        is_unnamed = name in (None, "", self._origin.model)
        if _has_base(adapter) if self._origin.folder else is_unnamed and (adapter / "config.json").is_file():
            return self._origin
        if not name or is_unnamed:
            raise LoadError(f"It is an adapter, and base_model_name_or_path in its {CONFIG_FILE} names no base.")
        return self._other(name, config.revision)

    def _assembled(self, base: Checkpoint, adapter: Path | None, config_only: bool) -> Checkpoint:
        entry = self._entry
        if not (adapter or entry.hf_overrides or entry.tokenizer or entry.chat_template):
            return base
        overlay = Overlay(base)
        config = base.config
        if adapter:
            overlay_parts.add_adapter(overlay, adapter)
            config = overridden(config, _implied_by(adapter, base, config_only))
        if adapter or entry.hf_overrides:
            overlay.write("config.json", overridden(config, entry.hf_overrides))
        if entry.tokenizer and not config_only:
            with about(f"Its tokenizer {entry.tokenizer}"):
                if expanded(entry.tokenizer).is_file():
                    raise LoadError("It is a file. Name the folder that holds it.")
                overlay_parts.add_tokenizer(overlay, self._other(entry.tokenizer).locate())
        if entry.chat_template:
            overlay_parts.add_templates(overlay, read_given_templates(entry.chat_template))
            overlay.has_given_template = True
        return overlay
