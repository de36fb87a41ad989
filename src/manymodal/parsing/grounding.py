"""Reads the boxes that a model wrote, on its own scale, into pixels of the image that was sent."""

import re
from collections.abc import Sequence
from typing import Any

Size = tuple[int, int]
Json = dict[str, Any]

_NUMBER = r"\s*(\d{1,4})\s*"
BOX = re.compile(rf"\[{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}\]")
POINT = re.compile(rf"\({_NUMBER},{_NUMBER}\)")


def in_pixels(numbers: Sequence[str | float], scale: int | Size, size: Size) -> list[int]:
    """Alternating x and y, kept within the image. `scale` is what the model calls its far edges."""
    edges = (scale, scale) if isinstance(scale, int) else scale
    shares = (max(0, min(float(value) / edges[index % 2], 1)) for index, value in enumerate(numbers))
    return [round(share * size[index % 2]) for index, share in enumerate(shares)]


def bounds_of(corners: Sequence[Sequence[int]]) -> list[int]:
    xs, ys = zip(*corners, strict=True)
    return [min(xs), min(ys), max(xs), max(ys)]


def grounding(
    size: Size, boxes: list[Json], action: Json | None = None, points: list[Json] | None = None
) -> Json | None:
    if not boxes and not action and not points:
        return None
    found = {"image": {"width": size[0], "height": size[1]}, "boxes": boxes, "action": action}
    return found if points is None else found | {"points": points}
