"""Rewrites the JSON schemas that Pydantic and Zod emit into what llguidance enforces.

A rewrite may narrow a schema but never widen it, so whatever is generated is valid under the original.
"""

import re
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_HOLDS_ONE = ("items", "additionalProperties", "additionalItems")
_HOLDS_LIST = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_HOLDS_MAP = ("properties", "patternProperties", "$defs", "definitions")
_COMBINES = {"$ref", "anyOf", "oneOf", "allOf"}
_ABOUT_KEYS = {"properties", "required", "minProperties", "patternProperties", "additionalProperties"}
_ANNOTATIONS = {"title", "description"}

_ENFORCED_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_NARROWER_FORMATS = {"ipvanyaddress": "ipv4", "uri-reference": "uri", "url": "uri", "idn-email": "email"}
_ANY_STRING_FORMATS = {"password", "path", "binary", "string", "text"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# llguidance's own formats allow the year 0, any 29 February, and leap seconds, which parsers refuse.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_NOT_29_FEBRUARY = "((0[13-9]|1[0-2])-[0-9]{2}|02-([01][0-9]|2[0-8]))"
_DAY = f"(([1-9]...|0[1-9]..|00[1-9].|000[1-9])-{_NOT_29_FEBRUARY}|(..{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = "..:..:[0-5]"
_REAL_MOMENTS = {"date": f"^{_DAY}", "date-time": f"^{_DAY}T{_CLOCK}", "time": f"^{_CLOCK}"}
# Zod's pattern for an email address starts with these, and the format says as much.
_NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)"
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_LARGEST_BOUND = 10**18


def _nodes(schema: Any) -> Iterator[Schema]:
    if not isinstance(schema, dict):
        return
    yield schema
    for key, value in list(schema.items()):
        if key in _HOLDS_MAP and isinstance(value, dict):
            children = list(value.values())
        else:
            children = value if key in _HOLDS_LIST and isinstance(value, list) else [value] * (key in _HOLDS_ONE)
        for child in children:
            yield from _nodes(child)


def narrow(schema: Schema) -> None:
    """In place."""
    # Closing an object could clash with the keys that a schema combined with it asks for.
    may_close = not any("allOf" in n or (n.keys() & _COMBINES and n.keys() & _ABOUT_KEYS) for n in _nodes(schema))
    for node in _nodes(schema):
        node.pop("x-guidance", None)  # it could switch enforcement off
        _rewrite_key_names(node, schema)
        _rewrite_format(node)
        _rewrite_union(node)
        _rewrite_limits(node)
        if may_close:
            _close(node, is_root=node is schema)


def _close(node: Schema, *, is_root: bool) -> None:
    """A model that is free to invent keys does."""
    declared, required = node.get("properties", {} if "patternProperties" in node else None), node.get("required", [])
    if not (isinstance(declared, dict) and isinstance(required, list)) or "minProperties" in node:
        return
    if (declared or is_root or "patternProperties" in node) and all(
        isinstance(name, str) and name in declared for name in required
    ):
        node.setdefault("additionalProperties", False)


def _rewrite_key_names(node: Schema, root: Schema) -> None:
    names = node.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"} and isinstance(root.get("$defs"), dict):
        names = root["$defs"].get(str(names["$ref"]).removeprefix("#/$defs/"))
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    rules, values = names.keys() - _ANNOTATIONS - {"type"}, node.get("additionalProperties", True)
    if rules and node.keys() & {"properties", "patternProperties"}:
        return
    if rules == {"enum"} and isinstance(names["enum"], list):
        node |= {"properties": {str(name): values for name in names["enum"]}, "additionalProperties": False}
    elif rules == {"pattern"}:
        node |= {"patternProperties": {str(names["pattern"]): values}, "additionalProperties": False}
    elif rules:
        return
    del node["propertyNames"]


def _rewrite_format(node: Schema) -> None:
    name, pattern = node.get("format"), node.get("pattern")
    if not isinstance(name, str):
        return
    if name == "email" and isinstance(pattern, str) and pattern.startswith(_NO_STRAY_DOTS):
        node["pattern"] = "^" + pattern.removeprefix(_NO_STRAY_DOTS)
    elif name in _REAL_MOMENTS:
        node.setdefault("pattern", _REAL_MOMENTS[name])
    elif name in _NARROWER_FORMATS:
        node["format"] = _NARROWER_FORMATS[name]
    elif re.fullmatch("uuid[1-8]", name) and pattern is None:
        node |= {"format": "uuid", "pattern": _UUID % name[-1]}
    elif name in _ANY_STRING_FORMATS or (pattern and name not in _ENFORCED_FORMATS):  # Zod's pattern says it all
        del node["format"]


def _rewrite_union(node: Schema) -> None:
    tag = node.get("discriminator")
    if "oneOf" in node and isinstance(tag, dict) and "propertyName" in tag:
        node.setdefault("required", [tag["propertyName"]])  # without it the branches would overlap
    branches = node.get("anyOf")
    if not (isinstance(branches, list) and all(isinstance(branch, dict) for branch in branches)):
        return
    branches = [branch for branch in branches if branch != {"not": {}}]  # how Zod 3 says "undefined"
    if any(branch.get("type") == "number" for branch in branches):  # a Decimal is a number, or a string of one
        branches = [branch for branch in branches if not _LOOKAROUND.search(str(branch.get("pattern", "")))]
    node["anyOf"] = branches


def _rewrite_limits(node: Schema) -> None:
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    for key, sign in (("maximum", 1), ("exclusiveMaximum", 1), ("minimum", -1), ("exclusiveMinimum", -1)):
        if isinstance(bound := node.get(key), int | float) and bound * sign > _LARGEST_BOUND:
            node[key] = sign * _LARGEST_BOUND
