"""Reads the boxes that a model wrote, on its own scale, into pixels of the image that was sent."""

import re
from collections.abc import Sequence
from typing import Any

Size = tuple[int, int]
Json = dict[str, Any]

_NUMBER = r"\s*(\d{1,4})\s*"
BOX = re.compile(rf"\[{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}\]")
_POINT = re.compile(rf"\({_NUMBER},{_NUMBER}\)")
_DEEPSEEK = re.compile(r"<\|ref\|>((?:(?!<\|).)*)<\|/ref\|>|<\|det\|>([^<]*)", re.DOTALL)
_QWEN = re.compile(
    r"<\|object_ref_start\|>((?:(?!<\|).)*)<\|object_ref_end\|>|<\|(box|quad)_start\|>([^<]*)", re.DOTALL
)


def in_pixels(numbers: Sequence[str | int], scale: int, size: Size) -> list[int]:
    """Alternating x and y, kept within the image."""
    return [round(min(int(value), scale) / scale * size[index % 2]) for index, value in enumerate(numbers)]


def grounding(size: Size, boxes: list[Json], action: Json | None = None) -> Json | None:
    if not boxes and not action:
        return None
    return {"image": {"width": size[0], "height": size[1]}, "boxes": boxes, "action": action}


def read_deepseek_boxes(text: str, size: Size) -> Json | None:
    boxes, label = [], None
    for match in _DEEPSEEK.finditer(text):
        if match[2] is None:
            label = match[1]
        else:
            boxes += [{"label": label, "box": in_pixels(box, 999, size)} for box in BOX.findall(match[2])]
            label = None
    return grounding(size, boxes)


def read_qwen_boxes(text: str, size: Size) -> Json | None:
    boxes: list[Json] = []
    label, previous_end = None, 0
    for match in _QWEN.finditer(text):
        # A label covers the boxes that follow it with no words between.
        if text[previous_end : match.start()].strip(" ,\n") not in ("", "<|box_end|>", "<|quad_end|>"):
            label = None
        previous_end = match.end()
        if match[2] is None:
            label = match[1]
            continue
        points = [in_pixels(point, 1000, size) for point in _POINT.findall(match[3])]
        corners = 2 if match[2] == "box" else 4
        for start in range(0, len(points) - corners + 1, corners):
            xs, ys = zip(*(shape := points[start : start + corners]), strict=True)
            outline = {"polygon": shape} if corners == 4 else {}
            boxes.append({"label": label, "box": [min(xs), min(ys), max(xs), max(ys)], **outline})
    return grounding(size, boxes)
