"""Rewrites the JSON schemas that Pydantic and Zod emit into what llguidance enforces.

A rewrite may narrow a schema but never widen it, so whatever is generated is valid under the original.
"""

import re

from manymodal.constraints import effort
from manymodal.constraints.patterns.translation import translate, translate_exactly
from manymodal.constraints.schema_walk import Schema, defined, gather_definitions, nodes
from manymodal.constraints.unique_items import distinct_arrays
from manymodal.core.json_reference import referred

_COMBINES = {"$ref", "anyOf", "oneOf", "allOf"}
_ABOUT_KEYS = {"properties", "required", "minProperties", "patternProperties", "additionalProperties"}
# Without these a grammar is shorter. x-guidance could switch enforcement off.
_NOT_RULES = ("title", "description", "examples", "$comment", "$schema", "x-guidance")
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")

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
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_LARGEST_BOUND = 10**18
_LARGEST_COUNT = 2**31 - 1


@effort.limited()
def narrow(schema: Schema) -> None:
    """In place. A ValueError names what cannot be enforced; llguidance names the rest."""
    gather_definitions(schema)
    # Closing an object could clash with the keys that a schema combined with it asks for.
    may_close = not any("allOf" in n or (n.keys() & _COMBINES and n.keys() & _ABOUT_KEYS) for _, n in nodes(schema))
    for _, node in nodes(schema):
        for keyword in _NOT_RULES:
            node.pop(keyword, None)
        rewrite_in_other_words(node)
        _rewrite_key_names(node, schema)
        _rewrite_format(node)
        _rewrite_union(node)
        _rewrite_limits(node)
        if node.get("uniqueItems") and (arrays := distinct_arrays(node, schema)):
            node["enum"] = arrays
            del node["uniqueItems"]
        if may_close:
            _close(node, is_root=node is schema)
    for _, node in list(nodes(schema)):
        _rewrite_patterns(node)


def rewrite_in_other_words(node: Schema) -> None:
    """Rewrites that neither narrow nor widen."""
    for keyword in COUNTS:
        if isinstance(count := node.get(keyword), float) and count.is_integer():
            node[keyword] = int(count)
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if not node.keys() & {*_COMBINES, "if", "dependentSchemas", "dependencies", "contains"}:
        for keyword, plain in _UNEVALUATED.items():
            if keyword in node and not (plain == "items" and isinstance(node.get("items"), list)):
                node.setdefault(plain, node.pop(keyword))


def knows_format(node: Schema) -> bool:
    """Whether llguidance will be left with no format that it refuses."""
    rewritten: Schema = {key: node[key] for key in ("format", "pattern") if key in node}
    _rewrite_format(rewritten)
    return "format" not in rewritten or str(rewritten["format"]) in _ENFORCED_FORMATS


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
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = referred(names, root)
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    rules, values = names.keys() - {*_NOT_RULES, "type"}, node.get("additionalProperties", True)
    if rules and node.keys() & {"properties", "patternProperties"}:
        return
    if rules == {"enum"} and isinstance(names["enum"], list):
        effort.spend(sum(50 + len(str(name)) for name in names["enum"]))
        values = defined(values, root) if isinstance(values, dict) else values  # or nested copies would multiply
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
    if name in _REAL_MOMENTS:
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
    for key in ("maxLength", "maxItems", "maxProperties"):
        if isinstance(count := node.get(key), int) and count > _LARGEST_COUNT:
            node[key] = _LARGEST_COUNT
    for key, sign in (("maximum", 1), ("exclusiveMaximum", 1), ("minimum", -1), ("exclusiveMinimum", -1)):
        if isinstance(bound := node.get(key), int | float) and bound * sign > _LARGEST_BOUND:
            node[key] = sign * _LARGEST_BOUND


def _rewrite_patterns(node: Schema) -> None:
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"], *more = translate(pattern)
        if more and isinstance(others := node.get("allOf", []), list):
            node["allOf"] = others + [{"pattern": one} for one in more]
    if isinstance(by_pattern := node.get("patternProperties"), dict):
        node["patternProperties"] = {translate_exactly(key): value for key, value in by_pattern.items()}
        if len(node["patternProperties"]) < len(by_pattern):
            raise ValueError("two of its patternProperties match the same keys")
