"""Sizes a model, and reads its weights into an engine. There is a subclass for each kind of engine."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

import torch
from tqdm import tqdm

from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.engine import Engine
from manymodal.core.errors import LoadError
from manymodal.families.base import AnyFamily
from manymodal.loading.footprint import Footprint
from manymodal.weights.store import Weights
from manymodal.weights.unread import check_unread

F = TypeVar("F", bound=AnyFamily)

FALLS_BACK = "%s goes to the reference engine: the batched one does not support %s."


class Loader(ABC, Generic[F]):
    """It chooses the dtype and the engine when it is made, so that what is loaded is what was measured."""

    def __init__(self, family: F, entry: ModelEntry, settings: Settings, device: torch.device) -> None:
        self.family, self.entry, self.settings, self.device = family, entry, settings, device

    @abstractmethod
    def measure(self) -> Footprint:
        """Raises if the model would not fit even alone."""

    @abstractmethod
    def load(self, footprint: Footprint) -> Engine: ...

    @contextmanager
    def _weights(self, unused: Collection[str] = ()) -> Iterator[Weights]:
        """To be read whole, but for what the patterns in `unused` match and what is harmless in any model."""
        weights, name = Weights.of(self.family.checkpoint), self.entry.served_name
        size = sum(info.size * info.itemsize for info in weights.stored.values())
        quiet = self.settings.log_format == "json"
        with tqdm(desc=f"Loading {name}", total=size, unit="B", unit_scale=True, disable=quiet) as progress:
            weights.on_read = progress.update
            yield weights
            progress.update(size - progress.n)
        for tensor in sorted({*weights.required} - weights.claimed):
            if not any(re.search(pattern, tensor) for pattern in unused):
                raise LoadError(f"Its adapter needs the tensor {tensor}, which the base model has no place for.")
        check_unread(weights.folder, weights.unread(), weights.claimed, unused)


class Plan(NamedTuple):
    """What is settled about a model before any of its weights are read."""

    loader: Loader[AnyFamily]
    footprint: Footprint
