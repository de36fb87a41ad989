"""Reads the YAML file as it was meant, and remembers the line of each key for error messages."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import Reader, ReaderError

from manymodal.config.setting_values import KEYS_OF_JSON
from manymodal.core.errors import LoadError

Place = tuple[str | int, ...]

# What word processors and web pages put in place of spaces and quotes.
_ZERO_WIDTH_SPACE = "\u200b"
_LOOKALIKES = str.maketrans({"\u00a0": " ", _ZERO_WIDTH_SPACE: None})
_CURLY_QUOTES = ("\u201c\u201d", "\u2018\u2019")
_MERGE = "tag:yaml.org,2002:merge"
_VERBATIM = ("adapters", *KEYS_OF_JSON)  # the keys below these are not settings
_MOST_VALUES = 100_000  # anchors can make a small file vast, or endless


def _is_quoted(scalar: yaml.ScalarNode | yaml.ScalarToken) -> bool:
    return scalar.style in ("'", '"')


def _has_curly_quotes(value: str) -> bool:
    return len(value) > 1 and value[0] + value[-1] in _CURLY_QUOTES


def _entry_key(place: Place) -> str | int | None:
    return place[2] if place[:1] == ("models",) and len(place) > 2 else None


def _as_in_json(text: str) -> Any:
    """YAML's own rules would make 1e6 text, and the word no false."""
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def _without_lookalikes(text: str) -> str:
    """What stands in quotes stays as it was written."""
    plain, places = text.translate(_LOOKALIKES), [i for i, mark in enumerate(text) if mark != _ZERO_WIDTH_SPACE]
    pieces, done = [], 0
    for token in yaml.scan(plain, yaml.SafeLoader):
        if isinstance(token, yaml.ScalarToken) and (
            _is_quoted(token) or (token.plain and _has_curly_quotes(token.value))
        ):
            start, end = token.start_mark.index, token.end_mark.index
            pieces += [plain[done:start], text[places[start] : places[end - 1] + 1]]
            done = end
    return "".join(pieces) + plain[done:]


class ConfigFile:
    """Scalars stay text until a setting's type reads them, so a key of 0123 or a model named 1.10 is kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Place, int] = {}
        text = self._text()
        try:
            root = yaml.compose(_without_lookalikes(text), yaml.SafeLoader)
            values = self._read(root, ()) if root else None
        except (yaml.YAMLError, RecursionError) as error:
            raise LoadError(self._explain(error, text)) from error
        if not isinstance(values, dict | None):
            raise LoadError(f"{path} must hold keys and values, such as 'models:'.")
        self.values: dict[str, Any] = values or {}

    def locate(self, place: Place) -> str:
        """The file and the nearest line."""
        known = (self._lines[place[:end]] for end in range(len(place), 0, -1) if place[:end] in self._lines)
        return f"{self.path}, line {line}" if (line := next(known, None)) else str(self.path)

    def _text(self) -> str:
        try:
            data = self.path.read_bytes()
        except OSError as error:
            raise LoadError(f"The config file {self.path} cannot be read: {error.strerror}.") from error
        try:
            return Reader(data).prefix(len(data)).removesuffix("\0")  # with which it marks the end
        except ReaderError as error:
            fault = f"is not UTF-8 text, at position {error.position}: {error.reason}"
            raise LoadError(f"{self.path} {fault}. Save it as UTF-8, with no control characters.") from error

    def _explain(self, error: Exception, text: str) -> str:
        if not (mark := getattr(error, "problem_mark", None)):
            return f"{self.path} is not valid YAML: {str(error).splitlines()[0]}."
        line = [*text.splitlines(), ""][min(mark.line, len(text.splitlines()))]
        if "\t" in line:
            fix = "Use spaces, not tabs"
        elif line.lstrip("\ufeff \u00a0").startswith("```"):
            fix = "Remove the ``` lines"
        elif "*" in line:
            fix = "Put a value that starts with * in quotes"
        else:
            fix = "Check the indentation, brackets and colons here and on the line before"
        return f"{self.path}, line {mark.line + 1}, is not valid YAML: {getattr(error, 'problem', '')}. {fix}."

    def _read(self, node: yaml.Node, place: Place) -> Any:
        self._lines.setdefault(place, node.start_mark.line + 1)
        if len(self._lines) > _MOST_VALUES:
            raise LoadError(f"{self.path} holds more than {_MOST_VALUES} values. Check its anchors.")
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, (*place, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, place)
        if node.tag.startswith("!") or re.fullmatch(r"\$\{.*\}", node.value):
            fix = "Variables are not expanded here. Leave the key out, and set its MANYMODAL_ variable"
            raise LoadError(f"{self.locate(place)}: {place[-1] if place else 'the file'}: {fix}.")
        if node.tag.endswith(":null") and place in (("api_key",), ("admin_key",)):  # it would leave the door open
            raise LoadError(f"{self.locate(place)}: {place[-1]} is empty. Put a key that starts with # in quotes.")
        assert isinstance(node, yaml.ScalarNode)
        if _is_quoted(node) or (node.style and _entry_key(place) == "chat_template"):
            return node.value
        if _has_curly_quotes(node.value):
            return node.value[1:-1]
        if node.tag.endswith(":null"):
            return None
        return _as_in_json(node.value) if _entry_key(place[:-1]) in KEYS_OF_JSON else node.value.strip()

    def _read_mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        is_verbatim = _entry_key(place) in _VERBATIM
        for key_node, value in node.value:
            if key_node.tag == _MERGE:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise LoadError(f"{self.locate(place)}: '<<' takes an anchor of keys and values.")
                    merged = self._read_mapping(source, place) | merged
                continue
            key = str(key_node.value) if is_verbatim else str(key_node.value).replace("-", "_")
            self._lines[*place, key] = key_node.start_mark.line + 1
            if key in own:
                raise LoadError(f"{self.locate((*place, key))}: '{key}' is given twice. Keep one.")
            own[key] = self._read(value, (*place, key))
        return {key: value for key, value in (merged | own).items() if is_verbatim or value is not None}
