"""Finds the subschemas of a JSON schema, and what its references lead to."""

from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any

from manymodal.core.json_reference import pointed_to, referred

Schema = dict[str, Any]

HOLDS_ONE = ("items", "additionalProperties", "additionalItems", "propertyNames")
HOLDS_LIST = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
HOLDS_MAP = ("properties", "patternProperties")
_DEFINITIONS = ("$defs", "definitions")
_IDENTIFIERS = ("$id", "id", "$anchor", "$dynamicAnchor")
_LONGEST_PATH = 120


def children(node: Schema) -> Iterator[tuple[str, Any, Any]]:
    """The keyword, the container and the key of each subschema."""
    for keyword, value in list(node.items()):
        if keyword in HOLDS_MAP and isinstance(value, dict):
            yield from ((keyword, value, name) for name in value)
        elif keyword in HOLDS_LIST and isinstance(value, list):
            yield from ((keyword, value, index) for index in range(len(value)))
        elif keyword in HOLDS_ONE:
            yield keyword, node, keyword


def nodes(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Each subschema that is in use, once, outer ones first. The caller may rewrite a node before it is entered.

    Its path is written as if references were inlined, and is empty or ends with a dot.
    """
    waiting: deque[tuple[str, Any]] = deque([("", root)])
    seen: dict[int, Schema] = {}
    while waiting:
        path, node = waiting.popleft()
        if isinstance(node, dict) and id(node) not in seen:
            seen[id(node)] = node
            yield path, node
            waiting.append((path, referred(node, root)))
            for keyword, holder, key in children(node):
                step = keyword if holder is node else f"{keyword}.{key}"
                waiting.append((f"{path}{step}."[-_LONGEST_PATH:], holder[key]))


def defined(node: Schema, root: Schema) -> Schema:
    """Adds a definition, and returns a reference to it."""
    definitions = root.setdefault("$defs", {})
    name = next(name for number in count(len(definitions)) if (name := f"ref{number}") not in definitions)
    definitions[name] = node
    return {"$ref": f"#/$defs/{name}"}


def gather_definitions(root: Schema) -> None:
    """Makes each reference that can be followed lead to the root or to one of its definitions.

    Zod points into other properties, and older drafts point to names. A rewrite would break either.
    """
    named, referring = _names_and_references(root)
    if not isinstance(root.get("$defs", {}), dict):
        del root["$defs"]
    places = {id(root): "#"}
    for keyword in _DEFINITIONS:
        own = root[keyword] if isinstance(root.get(keyword), dict) else {}
        places |= {id(one): f"#/{keyword}/{name}" for name, one in own.items() if not {*name} & {*"/~% #"}}
    pointing = []
    for node, resource in referring:
        address, _, fragment = node["$ref"].partition("#")
        for base in [named.get(address)] if address else [resource, root]:
            found = named.get(f"#{fragment}") if base and fragment[:1] not in "/" else pointed_to(fragment, base)
            if found is not None:
                pointing.append((node, found))
                break
    moving = {id(found): found for _, found in pointing if id(found) not in places}
    places |= {key: defined(found, root)["$ref"] for key, found in moving.items()}
    for node, found in pointing:
        node["$ref"] = places[id(found)]
    for key, found in moving.items():
        if isinstance(found, dict):  # a reference takes its place, so that it is written only once
            root["$defs"][places[key].rpartition("/")[2]] = dict(found)
            found.clear()
            found["$ref"] = places[key]


def _names_and_references(root: Schema) -> tuple[dict[str, Schema], list[tuple[Schema, Schema]]]:
    """Takes the names out of the schema. Each reference comes with the nearest node round it that has an `$id`."""
    named: dict[str, Schema] = {}
    referring, seen = [], set()
    waiting: list[tuple[Any, Schema]] = [(root, root)]
    while waiting:
        node, resource = waiting.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        for keyword in _IDENTIFIERS:
            if isinstance(name := node.pop(keyword, None), str):
                name = f"#{name}" if keyword.endswith("nchor") else name.removesuffix("#")
                named[name] = node
                resource = resource if name.startswith("#") else node
        if isinstance(node.get("$ref"), str):
            referring.append((node, resource))
            waiting.append((referred(node, root), root))
        waiting += [(holder[key], resource) for _, holder, key in children(node)]
        for keyword in _DEFINITIONS:
            if isinstance(own := node.get(keyword), dict):
                waiting += [(one, resource) for one in own.values()]
    return named, referring
