"""Reads the boxes and points that Qwen2.5-VL and later models write as JSON, and Qwen2.5-VL's points in XML."""

import html
import json
import re
from collections.abc import Iterator
from typing import Any

from manymodal.families.qwen2_vl.boxes import marked_boxes
from manymodal.parsing.grounding import Json, Size, bounds_of, grounding, in_pixels

_OBJECT_START = re.compile(r'\{\s*"')
_XML_POINTS = re.compile(r'<points?((?:\s+\w+="[^"<]*")+)\s*(?:/>|>([^<]*))')
_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')
_NUMBER = re.compile(r"\s*-?\d+(\.\d*)?\s*")
_DECODER = json.JSONDecoder(strict=False, parse_int=float, parse_constant=str)


def _objects_in(value: Any) -> Iterator[Json]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += reversed(value.values())
        elif isinstance(value, list):
            pending += reversed(value)


def _json_objects(text: str) -> Iterator[Json]:
    """Wherever they stand, so that those of a list that was cut short are kept."""
    end = 0
    while start := _OBJECT_START.search(text, end):
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            end = start.end()
        else:
            yield from _objects_in(value)


def _coordinates(value: Any, count: int) -> list[list[float]]:
    """From one list of so many numbers, or a list of such lists."""
    candidates = [value, *value] if isinstance(value, list) else []
    return [x for x in candidates if isinstance(x, list) and [type(number) for number in x] == [float] * count]


def _xml_points(text: str) -> Iterator[tuple[str | None, list[str]]]:
    for match in _XML_POINTS.finditer(text):
        attributes = dict(_ATTRIBUTE.findall(match[1]))
        label = html.unescape((match[2] or "").strip() or attributes.get("alt", "")) or None
        for name, x in attributes.items():
            if name[0] == "x" and all(map(_NUMBER.fullmatch, point := [x, attributes.get(f"y{name[1:]}", "")])):
                yield label, point


def read_boxes_and_points(text: str, scale: int | Size, size: Size) -> Json | None:
    boxes, points = marked_boxes(text, scale, size), list[Json]()
    for found in _json_objects(text) if '_2d"' in text else ():
        # Text that was spotted has the second.
        label = next((x for key in ("label", "text_content") if isinstance(x := found.get(key), str)), None)
        if label:  # an escape can spell half of a surrogate pair, which no reply could carry
            label = label.encode(errors="replace").decode()
        for corners in (in_pixels(box, scale, size) for box in _coordinates(found.get("bbox_2d"), 4)):
            boxes.append({"label": label, "box": bounds_of([corners[:2], corners[2:]])})
        points += [{"label": label, "point": in_pixels(x, scale, size)} for x in _coordinates(found.get("point_2d"), 2)]
    points += [{"label": label, "point": in_pixels(point, scale, size)} for label, point in _xml_points(text)]
    return grounding(size, boxes, points=points)
