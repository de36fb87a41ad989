"""A completion that fills the gap between two texts."""

from collections.abc import Iterator
from dataclasses import dataclass

from manymodal.core.request import RawPrompt


@dataclass(frozen=True, kw_only=True)
class Infill(RawPrompt):
    suffix: str

    def texts(self) -> Iterator[str]:
        yield from super().texts()
        yield self.suffix
