"""Reads CogAgent's replies. An operation looks like Python, but it is parsed by hand and never evaluated."""

import re
from typing import Any

from manymodal.parsing.grounding import BOX, Json, Size, grounding, in_pixels

OPERATION_LINE = re.compile(r"Grounded Operation:\s*(.*)")
ACTION_LINE = re.compile(r"Action:\s*(.*)")

_SCALE = 1000
_MAX_DEPTH = 8
_TOKEN = re.compile(
    r"""\s*('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d{1,9}(?:\.\d+)?|[A-Za-z_]\w*|[][(),=])""", re.DOTALL
)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "'": "'", '"': '"', "\\": "\\"}
_CONSTANTS = {"True": True, "False": False, "None": None}
_REQUIRED = {
    **{name: {"box"} for name in ("CLICK", "DOUBLE_CLICK", "RIGHT_CLICK", "HOVER")},
    **{f"SCROLL_{way}": {"box", "step_count"} for way in ("UP", "DOWN", "LEFT", "RIGHT")},
    **{f"KEY_{move}": {"key"} for move in ("PRESS", "DOWN", "UP")},
    "TYPE": {"box", "text"},
    "GESTURE": {"actions"},
    "QUOTE_TEXT": {"box", "output"},
    "QUOTE_CLIPBOARD": {"output"},
    "LLM": {"prompt", "output"},
}
_SENSITIVITY = {"<<敏感操作>>": True, "<<一般操作>>": False}


class _Parser:
    """Raises ValueError at anything outside the grammar."""

    def __init__(self, text: str, size: Size) -> None:
        self._text, self._size, self._at = text, size, 0

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def _take(self) -> str:
        if not (match := _TOKEN.match(self._text, self._at)):
            raise ValueError
        self._at = match.end()
        return match[1]

    def _skip(self, token: str) -> bool:
        match = _TOKEN.match(self._text, self._at)
        return bool(match and match[1] == token and self._take())

    def _require(self, token: str) -> None:
        if not self._skip(token):
            raise ValueError

    def call(self, name: str | None = None, depth: int = 0) -> Json:
        name = name or self._take()
        arguments: Json = {}
        if not (name.isidentifier() and name.isupper()):
            raise ValueError
        if name == "END" and not self._text.startswith("(", self._at):
            return {"name": name, "arguments": arguments}
        self._require("(")
        while not self._skip(")"):
            if not (key := self._take()).isidentifier():
                raise ValueError
            self._require("=")
            value = self._value(depth + 1)
            arguments[key] = self._box(value) if key == "box" else value
            self._skip(",")
        if not arguments.keys() >= _REQUIRED.get(name, set()):
            raise ValueError
        return {"name": name, "arguments": arguments}

    def _value(self, depth: int) -> Any:
        token = self._take()
        if depth > _MAX_DEPTH:
            raise ValueError
        if token[0] in "'\"":
            return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), token[1:-1])
        if token == "[":
            items = []
            while not self._skip("]"):
                items.append(self._value(depth + 1))
                self._skip(",")
            return items
        if token in _CONSTANTS:
            return _CONSTANTS[token]
        if token.isidentifier():
            return self.call(token, depth)
        return float(token) if "." in token else int(token)

    def _box(self, value: Any) -> list[int]:
        box = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not (isinstance(box, list) and len(box) == 4 and all(type(x) is int and 0 <= x <= _SCALE for x in box)):
            raise ValueError
        return in_pixels(box, _SCALE, self._size)


def read_gui_reply(text: str, size: Size) -> Json | None:
    line = OPERATION_LINE.search(text)
    before = text[: line.start()] if line else text
    boxes: list[Json] = [{"label": None, "box": in_pixels(box, _SCALE, size)} for box in BOX.findall(before)]
    if not line:
        return grounding(size, boxes)
    parser = _Parser(text[line.start(1) :], size)
    try:
        action = parser.call()
    except ValueError:  # cut short or malformed: half an action must not be carried out
        return grounding(size, boxes)
    if box := action["arguments"].get("box"):
        label = action["arguments"].get("element_info")
        boxes.append({"label": label if isinstance(label, str) else None, "box": box})
    described = ACTION_LINE.search(before)
    action["description"] = described[1].strip() if described else None
    action["sensitive"] = next((verdict for mark, verdict in _SENSITIVITY.items() if mark in parser.rest), None)
    return grounding(size, boxes, action)
