"""The tensors of a base that its adapter changes, as they are with the adapter merged in."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from manymodal.core.errors import LoadError
from manymodal.weights.formats.file import TensorInfo, WeightFile
from manymodal.weights.lora.names import HEAD, common_name, is_embedding, misfit
from manymodal.weights.lora.tensors import Factors, Lora
from manymodal.weights.roles import layer_of
from manymodal.weights.weight import Values, dequantized

# Their layers store [inputs, outputs]. PEFT goes by the layer too, whatever fan_in_fan_out says.
_MADE_OF_CONV1D = ("gpt2", "gpt-sw3", "openai-gpt")


def _merged(read: Callable[[], Values], factors: Factors, transposed: bool) -> Tensor:
    up, down = factors.scaled_up(), factors.down.float()
    base = dequantized(read()).float()
    return base.addmm(down.T, up.T) if transposed else base.addmm(up, down)


class MergedTensors:
    """Nothing of the base is read yet. Sums are in float32, so they are rounded only once."""

    def __init__(self, lora: Lora, file_of: Mapping[str, WeightFile], model_type: str) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self._readers: dict[str, Callable[[], Values]] = {}
        self._file_of = file_of
        self._stored: defaultdict[str, list[str]] = defaultdict(list)
        for name in file_of:
            self._stored[common_name(name)].append(name)
        self._untie_head([*(f"{module}.weight" for module in lora.factors), *lora.whole])
        for name, values in lora.whole.items():
            self._replace(name, values)
        for module, factors in lora.factors.items():
            is_conv1d = model_type in _MADE_OF_CONV1D and layer_of(f".{module}.") is not None
            self._add(module, factors, is_conv1d or factors.is_embedding)

    def read(self, name: str) -> Values:
        return self._readers[name]()

    def _find(self, name: str) -> str | None:
        found = self._stored[common_name(name)]
        if len(found) > 1:
            raise LoadError(f"Its adapter's {name} could be the base's {' or '.join(found)}.")
        return found[0] if found else None

    def _current(self, name: str) -> tuple[TensorInfo, Callable[[], Values]]:
        if name in self.tensors:
            return self.tensors[name], self._readers[name]
        return self._file_of[name].tensors[name], partial(self._file_of[name].read, name)

    def _set(self, name: str, like: TensorInfo, read: Callable[[], Values]) -> None:
        """A quantized matrix cannot hold the sum, so it becomes one of floats."""
        self.tensors[name] = TensorInfo(like.shape, 2, torch.bfloat16) if like.coding else like
        self._readers[name] = read

    def _untie_head(self, changed: list[str]) -> None:
        """PEFT changes a tied head without the embedding, and the embedding without the head."""
        modules = [common_name(name).removesuffix(".weight") for name in changed]
        tables = [name for name in self._file_of if is_embedding(name.removesuffix(".weight"))]
        if tables and not self._find(f"{HEAD}.weight") and any(name == HEAD or is_embedding(name) for name in modules):
            outer, found, _ = tables[0].partition(".model.")  # as in language_model.model.embed_tokens
            head = f"{outer}.{HEAD}.weight" if found else f"{HEAD}.weight"
            self.tensors[head], self._readers[head] = self._current(tables[0])
            self._stored[f"{HEAD}.weight"] = [head]

    def _replace(self, name: str, values: Tensor) -> None:
        stored, shape = self._find(name), tuple(values.shape)
        like = self._current(stored)[0] if stored else TensorInfo(shape, values.itemsize, values.dtype)
        if like.shape[1:] != shape[1:]:  # it may have more tokens or labels, and its rows are checked when it is read
            raise LoadError(f"Its adapter does not fit. {misfit(name, shape, like.shape)}")
        self._set(stored or name, like._replace(shape=shape), lambda: values)

    def _add(self, module: str, factors: Factors, transposed: bool) -> None:
        stored, shape = self._find(f"{module}.weight"), factors.shape[:: -1 if transposed else 1]
        if stored is None:
            raise LoadError(f"Its adapter does not fit. {misfit(module, shape, None)}")
        like, read = self._current(stored)
        if like.shape != shape:
            raise LoadError(f"Its adapter does not fit. {misfit(module, shape, like.shape)}")
        if not factors.changes_nothing:
            self._set(stored, like, partial(_merged, read, factors, transposed))
