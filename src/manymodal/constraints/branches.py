"""Splits a schema into alternatives of one type each, for values that are not written as JSON."""

from collections.abc import Iterator
from typing import Any

from manymodal.constraints.schema_walk import Schema
from manymodal.core.json_reference import referred
from manymodal.parsing.calls.argument_types import type_of_value, value_types

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"}
_ANNOTATIONS |= {"$schema", "$id", "$comment", "$defs", "definitions"}
_ABOUT_KEYS = {"properties", "additionalProperties", "patternProperties"}
_DEEPEST, _MOST = 32, 256


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Raises ValueError where rules would have to be intersected."""
    found: list[Schema] = []
    for branch in _flattened(schema, root, 0):
        found += _by_type(branch, root)
        if len(found) > _MOST:
            raise ValueError(f"a value has more than {_MOST} alternatives")
    return found


def _rules(schema: Any) -> Schema:
    if not isinstance(schema, dict) and schema is not True:
        raise ValueError("a part of it is not a schema")
    return {} if schema is True else {key: value for key, value in schema.items() if key not in _ANNOTATIONS}


def _flattened(schema: Any, root: Schema, depth: int) -> Iterator[Schema]:
    if schema is False:
        return
    if depth > _DEEPEST:
        raise ValueError("its references are too deeply nested")
    rules = _rules(schema)
    if "$ref" in rules:
        options = [referred(rules, root)]
        del rules["$ref"]
    elif union := next((key for key in ("anyOf", "oneOf") if key in rules), None):
        options = rules.pop(union)  # llguidance has found that a oneOf's branches cannot overlap
    elif len(rules.get("allOf", ())) == 1:
        options = rules.pop("allOf")
    else:
        yield rules
        return
    for option in options:
        if option is not False:
            yield from _flattened(_merged(rules, _rules(option)), root, depth + 1)


def _merged(outer: Schema, inner: Schema) -> Schema:
    clashes = {key for key in outer.keys() & inner.keys() if outer[key] != inner[key]} - {"required"}
    if clashes or (outer.keys() & _ABOUT_KEYS and inner.keys() & _ABOUT_KEYS):
        raise ValueError(
            f"'{min(clashes, default='properties')}' is given twice, which this model's syntax cannot express"
        )
    required = [*outer.get("required", ()), *inner.get("required", ())]
    return outer | inner | ({"required": required} if required else {})


def _by_type(rules: Schema, root: Schema) -> Iterator[Schema]:
    stated = rules.get("type") or sorted(value_types(rules, root))
    values = [rules["const"]] if "const" in rules else rules.get("enum")
    for kind in stated if isinstance(stated, list) else [stated]:
        if values is None or any(type_of_value(value) == kind.replace("integer", "number") for value in values):
            yield rules | {"type": kind}
