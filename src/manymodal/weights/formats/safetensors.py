"""One shard in safetensors."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from manymodal.core.errors import LoadError
from manymodal.weights.formats.file import TensorInfo

_BYTES_BEFORE_REOPENING = 4 << 20  # opening takes far longer than reading a small tensor
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _info(header: Any) -> TensorInfo:
    kind = header.get_dtype().partition("_")[0]  # such as BF16, I32 or F8
    bits = int("".join(filter(str.isdigit, kind)) or 8)
    return TensorInfo(tuple(header.get_shape()), max(bits // 8, 1), _FLOATS.get(kind))


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (RuntimeError, MemoryError):  # Linux maps no file larger than its memory, and a shard may have 50 GB
        return safe_open(path, "pt", backend="pread")


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._shard: Any = None
        self._bytes_read = 0
        try:
            with safe_open(path, "pt", backend="pread") as shard:
                self.tensors = {name: _info(shard.get_slice(name)) for name in shard.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise LoadError(f"{path} is missing, cut short or damaged ({error}). Download it again.") from error

    def read(self, name: str) -> Tensor:
        # Opening the shard anew lets go of the pages that have been read, so weights are never resident twice.
        self._shard = self._shard or _opened(self._path)
        tensor = self._shard.get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _BYTES_BEFORE_REOPENING:
            self._shard, self._bytes_read = None, 0
        return tensor
