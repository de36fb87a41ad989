"""A checkpoint's tensors by name. Each is checked against the shape that the config calls for."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.weights.formats.file import TensorInfo, WeightFile
from manymodal.weights.formats.gguf.tensors import GgufTensors
from manymodal.weights.formats.pytorch import PytorchFile
from manymodal.weights.formats.quantized.files import QuantizedFiles
from manymodal.weights.formats.quantized.module import Unreadable
from manymodal.weights.formats.safetensors import SafetensorsFile
from manymodal.weights.lora.merged import MergedTensors
from manymodal.weights.lora.tensors import Lora
from manymodal.weights.weight import Values, Weight, dequantized


def _open(path: Path) -> WeightFile:
    return PytorchFile(path) if path.suffix == ".bin" else SafetensorsFile(path)


class Weights:
    def __init__(self, folder: Path, files: Iterable[WeightFile], unreadable: str | None = None) -> None:
        self.folder = folder
        self.unreadable = unreadable  # the kind of quantized weights that it holds, if only their raw tensors are here
        self.on_read: Callable[[int], object] = lambda size: None  # is given the bytes of each tensor, once
        self._file_of = {name: file for file in files for name in file.tensors}
        self.stored: Mapping[str, TensorInfo] = {name: file.tensors[name] for name, file in self._file_of.items()}
        self.claimed: set[str] = set()  # the names that have been asked for
        self.required: Collection[str] = ()  # an adapter's tensors that the base lacks, which must all be claimed
        self._coded = {name for name, info in self.stored.items() if info.coding}
        self._checkpoint: Checkpoint | None = None  # its folder may last only as long as it does
        self._prefix = ""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Weights":
        """With its adapter merged in, if it has one."""
        weights = cls._of_files(checkpoint)
        weights._checkpoint = checkpoint
        if checkpoint.adapter and not weights.unreadable:
            merged = MergedTensors(Lora.read(checkpoint.adapter), dict(weights._file_of), checkpoint.model_type)
            weights.required = merged.tensors.keys() - weights.stored.keys()
            weights._file_of |= dict.fromkeys(merged.tensors, merged)
            weights.stored = {**weights.stored, **merged.tensors}
        return weights

    @classmethod
    def _of_files(cls, checkpoint: Checkpoint) -> "Weights":
        if gguf := checkpoint.gguf:
            return cls(Path(gguf.first.name), [GgufTensors(gguf, checkpoint.config)])
        folder, files = checkpoint.folder, [_open(checkpoint.folder / n) for n in checkpoint.stored_weight_files()]
        if not (quantization := checkpoint.config.get("quantization_config")):
            return cls(folder, files)
        try:
            return cls(folder, [QuantizedFiles(files, quantization)])
        except Unreadable as kind:
            return cls(folder, files, str(kind))

    def unread(self) -> set[str]:
        """But for the bias of zeros that some quantizers give every layer."""

        def is_blank(name: str) -> bool:
            matrix = name.removesuffix("bias") + "weight"
            return matrix in self._coded and not dequantized(self._file_of[name].read(name)).any()

        return {name for name in self.stored.keys() - self.claimed if not is_blank(name)}

    def under(self, prefix: str) -> "Weights":
        scoped = copy.copy(self)
        scoped._prefix = f"{self._prefix}{prefix}."
        return scoped

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self.stored

    def stored_dtype(self) -> torch.dtype | None:
        """That of the first matrix."""
        for info in self.stored.values():
            if len(info.shape) == 2 and info.float_type:
                return info.float_type
        return None

    def reader(self, name: str, *shape: int, floats: bool = True) -> Callable[[], Tensor]:
        """As `values_reader`, but it dequantizes."""
        read = self.values_reader(name, *shape, floats=floats)
        return lambda: dequantized(read())

    def values_reader(self, name: str, *shape: int, floats: bool = True) -> Callable[[], Values]:
        """Checks now, and reads later. What it reads may be a view of a file that can change under us."""
        name = self._prefix + name
        if (info := self.stored.get(name)) is None:
            raise LoadError(f"The weights in {self.folder} lack the tensor {name}.")
        if info.shape != shape:
            raise LoadError(
                f"The tensor {name} in {self.folder} has shape {list(info.shape)}, "
                f"but config.json calls for {list(shape)}."
            )
        file = self._file_of[name]
        if floats and not (info.float_type or info.coding):
            raise LoadError(f"The tensor {name} in {self.folder} is quantized ({dequantized(file.read(name)).dtype}).")
        if name not in self.claimed:
            self.claimed.add(name)
            self.on_read(info.size * info.itemsize)
        return lambda: file.read(name)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A copy."""
        return self.reader(name, *shape)().clone()

    def matrix(self, name: str, outputs: int, *inputs: int) -> Weight:
        """The `weight` of the module `name`. A convolution's filters are flattened."""
        read, width = self.values_reader(f"{name}.weight", outputs, *inputs), torch.Size(inputs).numel()
        flattened = read if len(inputs) == 1 else lambda: dequantized(read()).flatten(1)
        return Weight.lazy(outputs, width, flattened, f"{self._prefix}{name}.weight")

    def linear(self, outputs: Mapping[str, int], inputs: int, *, bias: bool) -> tuple[Weight, Tensor | None]:
        """The weight and bias of layers that read the same input, fused into one."""
        weight = Weight.fuse([self.matrix(name, width, inputs) for name, width in outputs.items()])
        if not bias:
            return weight, None
        return weight, torch.cat([self.tensor(f"{name}.bias", width) for name, width in outputs.items()])
