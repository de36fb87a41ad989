"""One shard in PyTorch's own format: a pickle, of which nothing but tensors is unpickled."""

import pickle
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from manymodal.core.errors import LoadError
from manymodal.weights.formats.file import TensorInfo


def _info(tensor: Tensor) -> TensorInfo:
    is_float = tensor.is_floating_point() and tensor.itemsize >= 2
    return TensorInfo(tuple(tensor.shape), tensor.itemsize, tensor.dtype if is_float else None)


class PytorchFile:
    def __init__(self, path: Path) -> None:
        try:
            # Files from before PyTorch 1.6 are not archives, and cannot be mapped.
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            raise LoadError(
                f"{path} is damaged, or holds more than tensors. Code that comes with a checkpoint is never run."
            ) from error
        except Exception as error:
            raise LoadError(f"{path} is missing, cut short or damaged ({error}). Download it again.") from error
        if not isinstance(stored, dict):
            raise LoadError(f"{path} must hold tensors by name.")
        self._stored = {name: value.detach() for name, value in stored.items() if isinstance(value, Tensor)}
        self.tensors = {name: _info(tensor) for name, tensor in self._stored.items()}

    def read(self, name: str) -> Tensor:
        return self._stored[name]
