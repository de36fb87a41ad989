"""Reads an adapter's folder into the factors of each module that it changes."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from manymodal.core.errors import LoadError
from manymodal.weights.formats.pytorch import PytorchFile
from manymodal.weights.formats.safetensors import SafetensorsFile
from manymodal.weights.lora import CONFIG_FILE, MERGE_IT, WEIGHT_FILES
from manymodal.weights.lora.names import HEAD, common_name, is_embedding

if TYPE_CHECKING:
    from manymodal.weights.lora.config import LoraConfig

_PEFT_PREFIX = "base_model.model."
# Trainers that save a state dict themselves leave the adapter's name, "default", in the keys.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<half>[AB])(\.default)?(\.weight)?")
_WRAPPED = re.compile(r"\.(base_layer|modules_to_save(\.default)?)\.")


class Factors(NamedTuple):
    """They add scale * up @ down to a matrix of [outputs, inputs]. An embedding's inputs are the tokens."""

    down: Tensor
    up: Tensor
    scale: float
    is_embedding: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    @property
    def changes_nothing(self) -> bool:
        """As in a module that no training example reached, such as a vision tower under training on text."""
        return not (self.scale and self.up.any() and self.down.any())

    def scaled_up(self) -> Tensor:
        return self.up.float() * self.scale


@dataclass(frozen=True)
class Lora:
    config: "LoraConfig"
    factors: Mapping[str, Factors]  # by module
    whole: Mapping[str, Tensor]  # the tensors that take the place of the base's, which may be mere copies of them

    @classmethod
    def read(cls, folder: Path) -> "Lora":
        # Late, since the layers also run where pydantic is not installed.
        from manymodal.weights.lora.config import LoraConfig

        config = LoraConfig.read(folder)
        halves: defaultdict[tuple[str, bool], dict[str, Tensor]] = defaultdict(dict)
        whole = {}
        for name, tensor in _tensors(folder).items():
            if found := _FACTOR.fullmatch(name):
                halves[found["module"], bool(found["embedding"])][found["half"]] = tensor
            elif ".lora_" in name:
                raise LoadError(f"It holds the tensor {name}, which is no part of plain LoRA. {MERGE_IT}")
            elif ".original_module." not in name:  # what one of modules_to_save has replaced
                whole[_WRAPPED.sub(".", name)] = tensor
        if not halves:
            raise LoadError(f"{folder} holds no LoRA factors.")
        if config.modules_to_save and not whole:
            raise LoadError(f"It lacks the tensors of its modules_to_save: {', '.join(config.modules_to_save)}.")
        try:
            factors = {module: _factors(config, module, pair, kind) for (module, kind), pair in halves.items()}
        except re.error as error:
            raise LoadError(f"The pattern {error.pattern!r} in {folder / CONFIG_FILE} is wrong: {error}.") from error
        touched = [*factors, *(name.rpartition(".")[0] for name in whole)]
        if config.ensure_weight_tying and any(is_embedding(name) or common_name(name) == HEAD for name in touched):
            raise LoadError(f"It sets ensure_weight_tying, which is not supported. {MERGE_IT}")
        return cls(config, factors, whole)

    def config_changes(self) -> dict[str, Any]:
        """The sizes of its own embedding and classifier, which may not be the base's."""
        changes: dict[str, Any] = {}
        for name, values in self.whole.items():
            if is_embedding(module := common_name(name).removesuffix(".weight")):
                changes["vocab_size"] = len(values)
            elif module in ("score", "classifier", "classifier.out_proj"):
                labels = {str(index): f"LABEL_{index}" for index in range(len(values))}
                changes |= {"id2label": labels, "label2id": None}
        return changes

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for module, (down, up, scale, _) in sorted(self.factors.items()):
            digest.update(f"{module} {scale} {down.shape} {up.shape} {down.dtype} {up.dtype}".encode())
            for half in (down, up):
                digest.update(half.view(torch.uint8).numpy().data)
        return digest.digest()


def _tensors(folder: Path) -> dict[str, Tensor]:
    """Copies, since a trainer may write the file again while it is served."""
    if not (path := next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)):
        raise LoadError(f"{folder} has no adapter weights: {WEIGHT_FILES[0]} is missing.")
    file, tensors = PytorchFile(path) if path.suffix == ".bin" else SafetensorsFile(path), {}
    for name, info in file.tensors.items():
        if not info.float_type:
            raise LoadError(f"The tensor {name} in {path} is not of 16 or 32-bit floats.")
        tensors[name.removeprefix(_PEFT_PREFIX)] = tensor = file.read(name).clone(memory_format=torch.contiguous_format)
        if not tensor.isfinite().all():
            raise LoadError(f"The tensor {name} in {path} holds NaN or infinity.")
    return tensors


def _factors(config: "LoraConfig", module: str, halves: Mapping[str, Tensor], of_embedding: bool) -> Factors:
    if missing := {"A", "B"} - halves.keys():
        raise LoadError(f"It lacks the tensor {module}.lora_{missing.pop()}.")
    down, up, rank = halves["A"], halves["B"], config.rank(module)
    if down.ndim != 2 or up.ndim != 2:
        raise LoadError(f"It changes {module}, which is not a linear layer. That is not supported. {MERGE_IT}")
    if len(down) != rank or up.shape[1] != rank:
        raise LoadError(
            f"The factors of {module} have the shapes {list(down.shape)} and {list(up.shape)}, "
            f"but {CONFIG_FILE} calls for rank {rank}."
        )
    if not config.targets(module):
        raise LoadError(
            f"It holds factors for {module}, which target_modules, exclude_modules or layers_to_transform "
            f"in {CONFIG_FILE} leaves out."
        )
    return Factors(down, up, config.scale(module), of_embedding)
