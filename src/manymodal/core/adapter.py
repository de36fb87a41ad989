"""A LoRA adapter whose files have been read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    key: bytes  # its name and a hash of its contents, which set its cached prefixes apart
    size: int  # the bytes that it takes while it is attached
    modules: Mapping[str, Any] = field(repr=False)  # the two factors, by the name of the matrix that they change


@runtime_checkable
class TakesAdapters(Protocol):
    """An engine that can run them."""

    async def attach(self, adapter: Adapter) -> None:
        """Raises `LoadError`, and changes nothing, if it does not fit the model. Attaching it again does nothing."""

    async def detach(self, adapter: Adapter) -> None:
        """No request may still be using it."""
