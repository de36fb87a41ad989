"""A matrix that has not been read yet, in whatever format it is stored."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from manymodal.weights.quantized import Quantized

T = TypeVar("T")
Values = Tensor | Quantized


def dequantized(values: Values) -> Tensor:
    return values.dequantize() if isinstance(values, Quantized) else values


def _format(values: Values) -> object:
    return values.format() if isinstance(values, Quantized) else None


def _joined(alike: list[Any]) -> Values:
    return Quantized.stacked(alike) if isinstance(alike[0], Quantized) else torch.cat(alike)


def _overlaps(runs: Iterable[tuple[T, int]], start: int, stop: int) -> Iterator[tuple[T, slice]]:
    """Of runs of so many rows, laid end to end, each that has some from `start` to `stop`, and which those are."""
    first = 0
    for run, rows in runs:
        if start < first + rows and first < stop:
            yield run, slice(max(start - first, 0), stop - first)
        first += rows


class Part(NamedTuple):
    """Consecutive rows in one format."""

    outputs: int
    read: Callable[[], Values]
    source: str = ""

    def take(self, rows: slice) -> "Part":
        return Part(len(range(self.outputs)[rows]), lambda: self.read()[rows], self.source)


class StoredRows(NamedTuple):
    """Consecutive rows of a matrix that are these rows of a tensor, unchanged. That is how an adapter finds them."""

    rows: Sequence[int]
    tensor: str = ""  # empty if they were computed
    total: int = 0  # the rows that the tensor has


@dataclass(frozen=True)
class Weight:
    """[outputs, inputs]. Fusing, slicing and reordering rows read nothing, and keep each part's format."""

    parts: tuple[Part, ...]
    inputs: int
    sources: tuple[str, ...]  # the names of its tensors in the checkpoint
    origins: tuple[StoredRows, ...]  # of all its rows, in order

    @classmethod
    def lazy(cls, outputs: int, inputs: int, read: Callable[[], Values], *sources: str) -> "Weight":
        """`read` gives the first source's own rows."""
        origin = StoredRows(range(outputs), sources[0] if sources else "", outputs)
        return cls((Part(outputs, read, *sources[:1]),), inputs, sources, (origin,))

    @classmethod
    def computed(cls, outputs: int, inputs: int, read: Callable[[], Values], *sources: str) -> "Weight":
        return replace(cls.lazy(outputs, inputs, read, *sources), origins=(StoredRows(range(outputs)),))

    @classmethod
    def of(cls, values: Values, *sources: str) -> "Weight":
        return cls.computed(values.shape[0], values.shape[1], lambda: values, *sources)

    @classmethod
    def fuse(cls, weights: Sequence["Weight"]) -> "Weight":
        """The rows of matrices that read the same input, one after another."""
        (inputs,) = {weight.inputs for weight in weights}
        parts = tuple(part for weight in weights for part in weight.parts)
        origins = tuple(run for weight in weights for run in weight.origins)
        return cls(parts, inputs, tuple(name for weight in weights for name in weight.sources), origins)

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    @property
    def source(self) -> str:
        """The first, which tells where in the model it is."""
        return self.sources[0] if self.sources else ""

    def rows(self, start: int, stop: int) -> "Weight":
        parts = _overlaps(((part, part.outputs) for part in self.parts), start, stop)
        origins = _overlaps(((run, len(run.rows)) for run in self.origins), start, stop)
        return replace(
            self,
            parts=tuple(part.take(rows) for part, rows in parts),
            origins=tuple(run._replace(rows=run.rows[rows]) for run, rows in origins),
        )

    def columns(self, start: int, stop: int) -> "Weight":
        def read() -> Values:
            return x.columns(start, stop) if isinstance(x := self.read(), Quantized) else x[:, start:stop]

        return Weight.computed(self.outputs, stop - start, read, *self.sources)

    def reordered(self, rows: Tensor) -> "Weight":
        before = [(run.tensor, run.total, row) for run in self.origins for row in run.rows]
        runs = groupby((before[row] for row in rows.tolist()), lambda origin: origin[:2])
        origins = tuple(StoredRows(array("i", (row for *_, row in run)), *tensor) for tensor, run in runs)
        return replace(self, parts=(Part(len(rows), lambda: self.read()[rows], self.source),), origins=origins)

    def mapped(self, outputs: int, inputs: int, change: Callable[[Tensor], Tensor]) -> "Weight":
        """For any other change, which needs it dequantized."""
        return Weight.computed(outputs, inputs, lambda: change(self.dequantize()), *self.sources)

    def read_by_format(self) -> list[Values]:
        """Its rows, with neighbouring parts of one format put together. Each may be a view of a file."""
        runs = [[*run] for _, run in groupby((part.read() for part in self.parts), _format)]
        return [_joined(run) if run[1:] else run[0] for run in runs]

    def read(self) -> Values:
        """Quantized if all its parts are, alike. The result may be a view of a file, so copy what is kept."""
        first, *others = runs = self.read_by_format()
        return torch.cat([dequantized(values) for values in runs]) if others else first

    def dequantize(self) -> Tensor:
        return dequantized(self.read())
