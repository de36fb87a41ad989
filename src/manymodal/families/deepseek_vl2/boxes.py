"""Reads DeepSeek-VL2's labelled boxes."""

import re

from manymodal.parsing.grounding import BOX, Json, Size, grounding, in_pixels

_MARKED = re.compile(r"<\|ref\|>((?:(?!<\|).)*)<\|/ref\|>|<\|det\|>([^<]*)", re.DOTALL)


def read_boxes(text: str, size: Size) -> Json | None:
    boxes, label = [], None
    for match in _MARKED.finditer(text):
        if match[2] is None:
            label = match[1]
        else:
            boxes += [{"label": label, "box": in_pixels(box, 999, size)} for box in BOX.findall(match[2])]
            label = None
    return grounding(size, boxes)
