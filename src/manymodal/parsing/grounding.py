"""Reads the boxes that a model wrote, on its own scale, into pixels of the image that was sent."""

import re
from collections.abc import Sequence
from typing import Any

Size = tuple[int, int]
Json = dict[str, Any]

_NUMBER = r"\s*(\d{1,4})\s*"
BOX = re.compile(rf"\[{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}\]")
POINT = re.compile(rf"\({_NUMBER},{_NUMBER}\)")


def in_pixels(numbers: Sequence[str | int], scale: int, size: Size) -> list[int]:
    """Alternating x and y, kept within the image."""
    return [round(min(int(value), scale) / scale * size[index % 2]) for index, value in enumerate(numbers)]


def grounding(size: Size, boxes: list[Json], action: Json | None = None) -> Json | None:
    if not boxes and not action:
        return None
    return {"image": {"width": size[0], "height": size[1]}, "boxes": boxes, "action": action}
