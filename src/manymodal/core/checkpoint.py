"""A model's folder on disk."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from manymodal.core.errors import LoadError
from manymodal.core.gguf_model import GgufModel

SAFETENSORS = "model.safetensors"
OTHER_TOKENIZER = ".other-tokenizer"
_INDEX = ".index.json"
_NAMED_WEIGHTS = re.compile(r"(\w[\w.-]*/)*\w[\w.-]*\.safetensors(\.index\.json)?")
_SUBFOLDER = re.compile(r"(\w[\w.-]*)?")


class ConfigValues(SimpleNamespace):
    """A config that transformers cannot read, with the attribute access of one that it can."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"config.json does not state '{name}'")

    def get_text_config(self) -> Any:
        return getattr(self, "text_config", self)


@dataclass
class Checkpoint:
    folder: Path
    gguf: GgufModel | None = None  # has the tokenizer and the weights, if the folder has only configs
    adapter: Path | None = None  # a PEFT folder, without which its weights would give wrong answers
    has_given_template: bool = False  # its chat template is the operator's

    def read_json(self, name: str) -> dict[str, Any]:
        """An absent file reads as empty."""
        return self._read(name, dict)

    def _read(self, name: str, kind: type[Any]) -> Any:
        path = self.folder / name
        if not path.is_file():
            return kind()
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise LoadError(f"{path} cannot be read: {error.strerror}.") from error
        except ValueError as error:
            raise LoadError(f"{path} is not valid JSON: {error}.") from error
        if not isinstance(content, kind):
            raise LoadError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}.")
        return content

    @cached_property
    def config(self) -> dict[str, Any]:
        if not (config := self.read_json("config.json")):
            raise LoadError(f"{self.folder} has no config.json, so it is not a transformers checkpoint.")
        return config

    @cached_property
    def modules(self) -> list[dict[str, Any]]:
        """The steps of a sentence-transformers model, each of which may have a subfolder."""
        modules = self._read("modules.json", list)
        for module in modules:
            if not isinstance(module, dict) or not _SUBFOLDER.fullmatch(str(module.get("path", ""))):
                raise LoadError(f"{self.folder / 'modules.json'} must list objects whose paths are plain subfolders.")
        return modules

    @property
    def other_tokenizer(self) -> Path | None:
        """The folder of a tokenizer that takes the place of its own."""
        return folder if (folder := self.folder / OTHER_TOKENIZER).is_dir() else None

    @property
    def model_type(self) -> str:
        return self.config.get("model_type", "")

    def weight_files(self, single: str = SAFETENSORS) -> list[str]:
        """In transformers' order: what config.json names, `single`, or its index's shards. They need not exist."""
        if single == SAFETENSORS and (named := self._named_weights):
            return self.indexed_files(named.removesuffix(_INDEX)) if named.endswith(_INDEX) else [named]
        return [single] if (self.folder / single).is_file() else self.indexed_files(single) or [single]

    def indexed_files(self, single: str = SAFETENSORS) -> list[str]:
        shards = self.read_json(single + _INDEX).get("weight_map", {})
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise LoadError(f"The weight_map of {self.folder / single}{_INDEX} must name a file for each tensor.")
        return sorted(set(shards.values()))

    @cached_property
    def _named_weights(self) -> str | None:
        if (name := self.read_json("config.json").get("transformers_weights")) is None:
            return None
        if not _NAMED_WEIGHTS.fullmatch(str(name)):
            raise LoadError(
                f"transformers_weights in config.json must name a safetensors file or index in {self.folder}."
            )
        if name.endswith(_INDEX) and not self.indexed_files(name.removesuffix(_INDEX)):
            raise LoadError(f"transformers_weights in config.json names {name}, which is missing or empty.")
        return name

    def stored_weight_files(self) -> list[str]:
        """Those that a load reads."""
        if self.has_safetensors or self._named_weights:
            return self.weight_files()
        pickled = self.weight_files("pytorch_model.bin")
        return pickled if any((self.folder / name).is_file() for name in pickled) else self.weight_files()

    @property
    def has_safetensors(self) -> bool:
        return any((self.folder / name).is_file() for name in self.weight_files())
