"""Reads Qwen2-VL's labelled boxes and quadrilaterals."""

import re

from manymodal.parsing.grounding import POINT, Json, Size, bounds_of, in_pixels

_MARKED = re.compile(
    r"<\|object_ref_start\|>((?:(?!<\|).)*)<\|object_ref_end\|>|<\|(box|quad)_start\|>([^<]*)", re.DOTALL
)


def marked_boxes(text: str, scale: int | Size, size: Size) -> list[Json]:
    boxes: list[Json] = []
    label, previous_end = None, 0
    for match in _MARKED.finditer(text):
        # A label covers the boxes that follow it with no words between.
        if text[previous_end : match.start()].strip(" ,\n") not in ("", "<|box_end|>", "<|quad_end|>"):
            label = None
        previous_end = match.end()
        if match[2] is None:
            label = match[1]
            continue
        points = [in_pixels(point, scale, size) for point in POINT.findall(match[3])]
        corners = 2 if match[2] == "box" else 4
        for start in range(0, len(points) - corners + 1, corners):
            shape = points[start : start + corners]
            outline = {"polygon": shape} if corners == 4 else {}
            boxes.append({"label": label, "box": bounds_of(shape), **outline})
    return boxes
