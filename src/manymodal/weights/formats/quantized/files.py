"""Shows a quantized checkpoint's files as one, in which each matrix is a single `weight` of its true shape."""

from collections.abc import Iterable, Mapping
from typing import Any

from manymodal.weights.formats.file import TensorInfo, WeightFile
from manymodal.weights.formats.quantized import awq, compressed_tensors, fp8, gptq, mxfp4
from manymodal.weights.formats.quantized.module import CodedMatrix, Module, Unreadable
from manymodal.weights.weight import Values

_READERS = {
    "awq": awq.find_matrix,
    "gptq": gptq.find_matrix,
    "compressed-tensors": compressed_tensors.find_matrix,
    "fp8": fp8.find_matrix,
}
_METHODS = (*_READERS, "mxfp4")


def _find_matrices(method: str, module: Module, config: Mapping[str, Any]) -> Mapping[str, CodedMatrix]:
    if method == "mxfp4":
        return mxfp4.find_experts(module)
    if method == "fp8" and (experts := fp8.find_experts(module, config)):
        return experts
    return {module.name: matrix} if (matrix := _READERS[method](module, config)) else {}


class QuantizedFiles:
    def __init__(self, files: Iterable[WeightFile], config: Mapping[str, Any]) -> None:
        """Raises Unreadable for any other format. `config` is the checkpoint's quantization_config."""
        if (method := config.get("quant_method", "bitsandbytes")) not in _METHODS:  # early bitsandbytes names none
            raise Unreadable(f"{method} weights")
        self._file_of = {name: file for file in files for name in file.tensors}
        self._matrices: dict[str, CodedMatrix] = {}
        self.tensors = {name: file.tensors[name] for name, file in self._file_of.items()}
        for name in dict.fromkeys(name.rpartition(".")[0] for name in self._file_of):
            found = _find_matrices(method, module := Module(name, self._file_of), config)
            for part in module.used:
                self.tensors.pop(part, None)
            for owner, matrix in found.items():
                self._matrices[f"{owner}.weight"] = matrix
                self.tensors[f"{owner}.weight"] = TensorInfo(matrix.shape, 1, None, matrix.coding)
        for name, info in self.tensors.items():
            if len(info.shape) > 2 and not info.float_type and "expert" in name:
                raise Unreadable(f"{method} weights whose experts are stored stacked")

    def read(self, name: str) -> Values:
        return self._matrices[name].read() if name in self._matrices else self._file_of[name].read(name)
