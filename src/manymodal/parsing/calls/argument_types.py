"""The JSON types that a tool's schema allows each argument, for syntaxes that do not spell types out."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from manymodal.core.json_reference import referred

ANY_TYPE = frozenset({"string", "number", "boolean", "null", "array", "object"})

# Hand-written schemas often have Python's names.
_ALIASES = {"integer": "number", "int": "number", "float": "number", "str": "string", "bool": "boolean"}
_ALIASES |= {"list": "array", "dict": "object"}
_BY_FIRST_CHARACTER = {'"': "string", "t": "boolean", "f": "boolean", "n": "null", "[": "array", "{": "object"}
_BY_CLASS = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_NODES_LOOKED_AT = 2000  # references can make a small schema vast


def type_of_text(json_text: str) -> str:
    return _BY_FIRST_CHARACTER.get(json_text[0], "number")


def type_of_value(value: Any) -> str:
    return _BY_CLASS.get(type(value), "number")


def _combined(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """The schema, and all that it refers to or combines."""
    waiting, seen = [schema], set[int]()
    while waiting and len(seen) < _NODES_LOOKED_AT:
        if isinstance(node := waiting.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting.append(referred(node, root))
            waiting += [x for key in ("anyOf", "oneOf", "allOf") if isinstance(node.get(key), list) for x in node[key]]


def _listed(node: dict[str, Any]) -> list[Any] | None:
    return [node["const"]] if "const" in node else node["enum"] if isinstance(node.get("enum"), list) else None


def _stated_types(node: dict[str, Any]) -> set[str]:
    if (values := _listed(node)) is not None:
        types = set(map(type_of_value, values))
    else:
        names = node.get("type") if isinstance(node.get("type"), list) else [node.get("type")]
        types = {_ALIASES.get(name.lower(), name.lower()) for name in names or () if isinstance(name, str)} & ANY_TYPE
    return types | {"null"} if types and node.get("nullable") is True else types


def value_types(schema: Any, root: Any) -> frozenset[str]:
    return frozenset(kind for node in _combined(schema, root) for kind in _stated_types(node)) or ANY_TYPE


def _properties(parameters: Any) -> Iterator[dict[str, Any]]:
    return (
        node["properties"] for node in _combined(parameters, parameters) if isinstance(node.get("properties"), dict)
    )


def declared_keys(parameters: Any) -> list[str]:
    return [key for properties in _properties(parameters) for key in properties]


class Expected(NamedTuple):
    """What one argument may be."""

    types: frozenset[str]
    strings: frozenset[str]  # those that its schema lists, which are strings whatever they look like

    @classmethod
    def of(cls, parameters: Any, key: str) -> "Expected":
        declared = [properties[key] for properties in _properties(parameters) if key in properties]
        schema = {"anyOf": declared or [node.get("additionalProperties") for node in _combined(parameters, parameters)]}
        listed = (value for node in _combined(schema, parameters) for value in _listed(node) or ())
        return cls(value_types(schema, parameters), frozenset(value for value in listed if isinstance(value, str)))
