"""The JSON types that a tool's schema allows each argument, for syntaxes that do not spell types out."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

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


def resolve(reference: Any, root: Any) -> Any:
    """None unless it points into this document."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for step in reference.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(step) if isinstance(root, dict) else None
    return root


def _combined(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """The schema, and all that it refers to or combines."""
    waiting, seen = [schema], set[int]()
    while waiting and len(seen) < _NODES_LOOKED_AT:
        if isinstance(node := waiting.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting.append(resolve(node.get("$ref"), root))
            waiting += [x for key in ("anyOf", "oneOf", "allOf") if isinstance(node.get(key), list) for x in node[key]]


def _stated_types(node: dict[str, Any]) -> set[str]:
    if "const" in node or isinstance(node.get("enum"), list):
        types = set(map(type_of_value, [node["const"]] if "const" in node else node["enum"]))
    else:
        names = node.get("type") if isinstance(node.get("type"), list) else [node.get("type")]
        types = {_ALIASES.get(name.lower(), name.lower()) for name in names or () if isinstance(name, str)} & ANY_TYPE
    return types | {"null"} if types and node.get("nullable") is True else types


def value_types(schema: Any, root: Any) -> frozenset[str]:
    return frozenset(kind for node in _combined(schema, root) for kind in _stated_types(node)) or ANY_TYPE


def argument_types(parameters: Any, key: str) -> frozenset[str]:
    objects = list(_combined(parameters, parameters))
    declared = [
        o["properties"][key] for o in objects if isinstance(o.get("properties"), dict) and key in o["properties"]
    ]
    return value_types({"anyOf": declared or [o.get("additionalProperties") for o in objects]}, parameters)
