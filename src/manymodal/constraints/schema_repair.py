"""Puts a loosely written schema into standard JSON Schema, less the keywords that are never enforced."""

import contextlib
from collections.abc import Iterator
from typing import Any

from manymodal.constraints import effort
from manymodal.constraints.patterns.translation import loosened, translate, translate_exactly
from manymodal.constraints.schema import COUNTS, knows_format, rewrite_in_other_words
from manymodal.constraints.schema_walk import Schema, children, gather_definitions, nodes
from manymodal.constraints.unique_items import distinct_arrays
from manymodal.core.json_reference import referred

_MAY_ADD_KEYS = {"if", "then", "else", "dependencies", "dependentSchemas", "dependentRequired", "extends"}
_MAY_ADD_KEYS |= {"$dynamicRef", "$recursiveRef"}
_NEVER_ENFORCED = {*_MAY_ADD_KEYS, "not", "disallow", "contains", "minContains", "maxContains", "divisibleBy"}
_NEVER_ENFORCED |= {"unevaluatedProperties", "unevaluatedItems"}
_ONLY_IN_PART = ("uri-reference", "idn-email")  # formats whose stricter stand-ins would bar ordinary values
_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")}
_TYPES |= {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array", "dict": "object"}
_SHAPES: dict[str, Any] = {
    **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems", "enum", "required"), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames"), dict | bool),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), int | float),
    **dict.fromkeys(("pattern", "format", "$ref"), str),
    **dict.fromkeys(COUNTS, int),
    "items": dict | list | bool,
    "type": str | list,
    "uniqueItems": bool,
}
RULES = {*_SHAPES, "const"}


@effort.limited()
def repair(root: Schema) -> list[str]:
    """In place. Returns the paths of what was left out."""
    gather_definitions(root)
    left_out = []
    for path, node in nodes(root):
        left_out += [path + keyword for keyword in _standardize(node, root)]
    for path, node in nodes(root):  # an array's items must be standard before they are counted
        if node.get("uniqueItems") and not _lists_its_arrays(node, root):
            del node["uniqueItems"]
            left_out.append(path + "uniqueItems")
    return left_out


def leave_out(node: Schema, keyword: str) -> None:
    """With those of its neighbours that would otherwise bar what it allowed."""
    value = node.pop(keyword, None)
    if keyword == "oneOf" and isinstance(value, list) and value:
        node.setdefault("anyOf", value)
    elif keyword == "patternProperties":
        node["additionalProperties"] = True
    elif keyword == "prefixItems":
        node.pop("items", None)
    elif keyword in {*_MAY_ADD_KEYS, "$ref", "allOf", "anyOf"} and "properties" in node:
        node.setdefault("additionalProperties", True)  # or narrowing would close the object


def _standardize(node: Schema, root: Schema) -> Iterator[str]:
    for keyword in [key for key in (*_SHAPES, *_NEVER_ENFORCED) if node.get(key, 0) is None]:
        del node[keyword]
    node.pop("$recursiveAnchor", None)
    if isinstance(node.get("required"), bool):
        del node["required"]
    if node.get("properties") == []:  # how PHP and Lua write an empty object
        node["properties"] = {}
    rewrite_in_other_words(node)
    for keyword in [key for key in node if _is_beyond_us(node, key, root)]:
        value = node.get(keyword)
        leave_out(node, keyword)
        if keyword == "pattern" and isinstance(value, str):
            with contextlib.suppress(ValueError):
                node["pattern"] = loosened(value)
        yield keyword
    if "type" in node:
        names = node["type"] if isinstance(node["type"], list) else [node["type"]]
        known = [_TYPES[name] for name in (str(name).lower() for name in names) if name in _TYPES]
        node["type"] = known if isinstance(node.pop("type"), list) else "".join(known)
        if not 0 < len(known) == len(names):
            del node["type"]
            yield "type"
    if node.get("format") in _ONLY_IN_PART or not (knows_format(node) or _holds_no_string(node)):
        del node["format"]
        yield "format"
    yield from _standardize_children(node)
    if node.pop("nullable", None) is True and node is not root:
        _allow_null(node)


def _is_beyond_us(node: Schema, keyword: str, root: Schema) -> bool:
    value = node[keyword]
    if keyword in _NEVER_ENFORCED or not isinstance(value, _SHAPES.get(keyword, object)):
        return True
    try:
        if keyword == "pattern":
            translate(value)
        for pattern in value if keyword == "patternProperties" else ():
            translate_exactly(pattern)
    except ValueError:
        return True
    if keyword == "$ref":
        return referred(node, root) is None
    return (keyword in COUNTS and value < 0) or (keyword in ("enum", "anyOf", "oneOf") and not value)


def _lists_its_arrays(node: Schema, root: Schema) -> bool:
    try:
        return bool(distinct_arrays(node, root))
    except ValueError:
        return False


def _holds_no_string(node: Schema) -> bool:
    return "string" not in node.get("type", "string")


def _standardize_children(node: Schema) -> Iterator[str]:
    required = [name for name in node.get("required", []) if isinstance(name, str)]
    if len(required) < len(node.get("required", [])):
        yield "required"
    for keyword, holder, key in children(node):
        child = holder[key]
        if isinstance(child, str) and child in _TYPES:
            holder[key] = {"type": child}
        elif child == {"not": {}}:  # Zod's "undefined" and "never"
            holder[key] = False
        elif not isinstance(child, dict | bool):
            holder[key] = {}
            yield f"{keyword}.{str(key)[:60]}"
        elif keyword == "properties" and isinstance(child, dict) and child.get("required") is True:
            required.append(key)
    if any(branch is not False for branch in node.get("anyOf", ())):
        node["anyOf"] = [branch for branch in node["anyOf"] if branch is not False]
    if required or "required" in node:
        node["required"] = list(dict.fromkeys(required))


def _allow_null(node: Schema) -> None:
    """OpenAPI's `nullable`."""
    if node.keys() & {"$ref", "allOf", "oneOf", "anyOf", "const"}:
        rules = {keyword: node.pop(keyword) for keyword in list(node) if keyword in RULES}
        node["anyOf"] = [rules, {"type": "null"}]
        return
    if "null" not in (kinds := node.get("type", "null")):
        node["type"] = [*kinds, "null"] if isinstance(kinds, list) else [kinds, "null"]
    if None not in node.get("enum", [None]):
        node["enum"] = [*node["enum"], None]
