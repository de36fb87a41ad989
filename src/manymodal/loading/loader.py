"""What is settled about a model before any of its weights are read."""

from typing import NamedTuple, Protocol

from manymodal.loading.footprint import Footprint
from manymodal.serving.pipeline import AnyModel


class Loader(Protocol):
    """Has chosen one model's device, dtype and engine, so that what is loaded is what was measured."""

    def measure(self) -> Footprint:
        """Raises if the model would not fit even alone."""

    def load(self, footprint: Footprint) -> AnyModel: ...


class Plan(NamedTuple):
    loader: Loader
    footprint: Footprint
