"""Attaches LoRA adapters to the matrices of a loaded model, however those were fused and reordered."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

import torch

from manymodal.backends.ops import Backend, LowRank, Matrix
from manymodal.core.adapter import Adapter
from manymodal.core.errors import LoadError
from manymodal.weights.lora import SERVE_IT_ALONE
from manymodal.weights.lora.names import HEAD, common_name, is_embedding, misfit
from manymodal.weights.lora.tensors import Factors
from manymodal.weights.weight import StoredRows, Weight

_NEVER_A_HEAD = re.compile(r"\.\d+\.|embed")  # a layer's matrix, or another table
_OTHER_WAYS = f"{SERVE_IT_ALONE} Or try --model-impl transformers."


@dataclass(eq=False)
class _Place:
    """Where the rows of one stored tensor lie in one matrix."""

    matrix: Matrix
    shape: tuple[int, int]  # the tensor's
    runs: list[tuple[int, StoredRows]] = field(default_factory=list)  # each with its first output in the matrix

    def update(self, factors: Factors) -> LowRank:
        (first, _), (last_start, last) = self.runs[0], self.runs[-1]
        scaled = factors.scaled_up()
        up = torch.zeros(last_start + len(last.rows) - first, scaled.shape[1])
        for start, run in self.runs:
            up[start - first : start - first + len(run.rows)] = scaled[list(run.rows)]
        return LowRank(first, factors.down.float(), up)


class AdapterTable:
    """It is made before the model is loaded. Only the engine's thread may attach and detach, between steps."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._places: defaultdict[str, list[_Place]] = defaultdict(list)
        self._attached: dict[Adapter, tuple[int, list[Matrix]]] = {}
        backend.on_matrix = self._record

    def stop_recording(self) -> None:
        """Once the decoder is loaded. An encoder's matrices never see a row's adapter, so they must not take one."""
        self._backend.on_matrix = None

    def id_of(self, adapter: Adapter) -> int:
        return self._attached[adapter][0]

    def attach(self, adapter: Adapter) -> None:
        """All or nothing. Attaching it again does nothing."""
        if adapter in self._attached:
            return
        updates: dict[int, tuple[Matrix, list[LowRank]]] = {}
        try:
            for module, factors in adapter.modules.items():
                for place in self._places_of(module, factors):
                    updates.setdefault(id(place.matrix), (place.matrix, []))[1].append(place.update(factors))
        except LoadError as error:
            raise LoadError(f"The adapter {adapter.name} does not fit this model. {error}") from None
        taken = {number for number, _ in self._attached.values()}
        number = next(number for number in count(1) if number not in taken)
        self._attached[adapter] = number, [matrix for matrix, _ in updates.values()]
        try:
            for matrix, own in updates.values():
                matrix.set_adapter(number, sorted(own, key=lambda update: update.first_output))
        except BaseException:
            self.detach(adapter)
            raise

    def detach(self, adapter: Adapter) -> None:
        number, matrices = self._attached.pop(adapter, (0, []))
        for matrix in matrices:
            matrix.set_adapter(number, ())

    def _record(self, weight: Weight, matrix: Matrix) -> None:
        places: dict[str, _Place] = {}
        first = 0
        for run in weight.origins:
            if run.tensor:
                places.setdefault(run.tensor, _Place(matrix, (run.total, weight.inputs))).runs.append((first, run))
            first += len(run.rows)
        for tensor, place in places.items():
            self._places[common_name(tensor.removesuffix(".weight"))].append(place)

    def _places_of(self, module: str, factors: Factors) -> list[_Place]:
        name = common_name(module)
        places = self._places.get(name) or (self._tied_head(factors.shape) if name == HEAD else [])
        if not places:
            raise _why_no_place(module, factors)
        if (shape := places[0].shape) != factors.shape:
            raise misfit(module, factors.shape, shape)
        if sum(len(run.rows) for place in places for _, run in place.runs) != shape[0]:
            raise LoadError(f"It changes {module}, which this model does not keep as one matrix. {SERVE_IT_ALONE}")
        return places

    def _tied_head(self, shape: tuple[int, int]) -> list[_Place]:
        """The embedding, if no other matrix could be the head. Adapters change its products and not its lookups."""
        alike = [name for name, places in self._places.items() if places[0].shape == shape]
        heads = [name for name in alike if is_embedding(name) or not _NEVER_A_HEAD.search(name)]
        return self._places[heads[0]] if len(heads) == 1 and is_embedding(heads[0]) else []


def _why_no_place(module: str, factors: Factors) -> LoadError:
    if "expert" in module:
        return LoadError(f"It changes {module}, which runs among the stacked experts. {_OTHER_WAYS}")
    if module.endswith("kv_b_proj"):
        return LoadError(f"It changes {module}, which is absorbed into latent attention. {_OTHER_WAYS}")
    return misfit(module, factors.shape, None)
