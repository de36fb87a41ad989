"""Sizes, durations and counts of tokens, as people write them."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt

# Memory comes in powers of two, so 8gb means 8GiB.
_BYTES = {"": 1, "b": 1} | {
    prefix + ending: 1024**power for power, prefix in enumerate("kmgt", 1) for ending in ("", "b", "i", "ib")
}
_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: " s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hour hours",
        86400: "d day days",
    }.items()
    for name in names.split(" ")
}


def _quantity(value: Any, units: Mapping[str, float], example: str) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d[\d_]*\.?\d*|\.\d+)\s*([a-z]*)\s*", value.lower())
    if not match or match[2] not in units:
        raise ValueError(f"Write a number and a unit, such as {example}")
    return float(match[1].replace("_", "")) * units[match[2]]


def _bytes(value: Any) -> Any:
    size = _quantity(value, _BYTES, "8GiB or 512MiB")
    if isinstance(size, int | float) and size < 1024:
        raise ValueError(f"{size:g} bytes is too little. Add a unit, such as 8GiB or 512MiB")
    return int(size) if isinstance(size, float) else size


def _tokens(value: Any) -> Any:
    """As vLLM reads them: 32k is 32,000, 32K is 32,768, and auto or -1 leaves it to the model."""
    if not isinstance(value, str):
        return value
    if value.strip().lower() in ("auto", "-1"):
        return None
    if match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)([kKmM])\s*", value):
        return int(Decimal(match[1]) * {"k": 1000, "K": 1 << 10, "m": 1000_000, "M": 1 << 20}[match[2]])
    return value


Tokens = Annotated[PositiveInt | None, BeforeValidator(_tokens)]
Size = Annotated[int, BeforeValidator(_bytes)]
Seconds = Annotated[float, BeforeValidator(lambda x: _quantity(x, _SECONDS, "30s or 10m")), Field(gt=0, lt=1e9)]


def show_size(size: float) -> str:
    unit, scale = next(((u, s) for u, s in (("GiB", 1 << 30), ("MiB", 1 << 20)) if size >= s), ("KiB", 1 << 10))
    return f"{size / scale:.1f} {unit}"
