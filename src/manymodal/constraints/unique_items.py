"""`uniqueItems` needs a memory that a grammar lacks, but few enough arrays can be listed."""

import math
from itertools import islice, permutations
from typing import Any

from manymodal.constraints import effort
from manymodal.constraints.schema_walk import Schema
from manymodal.core.json_reference import referred

_MOST_ARRAYS = 400  # every order of up to five values
_MOST_CHARACTERS = 64 << 10


def distinct_arrays(node: Schema, root: Schema) -> list[Any] | None:
    """An `enum` that stands for the node's `uniqueItems`, if there is a short one. Its other keywords still apply."""
    values = _values(node.get("items"), root, 0)
    least, most = node.get("minItems", 0), node.get("maxItems", _MOST_ARRAYS)
    if values is None or node.keys() & {"prefixItems", "enum"} or not (type(least) is type(most) is int):
        return None
    if any(isinstance(value, dict | list) for value in values):
        return None
    values = list({(isinstance(value, bool), value): value for value in values}.values())  # 1 is 1.0, but not true
    lengths = range(max(least, 0), min(most, len(values)) + 1)
    arrays = list(islice((one for length in lengths for one in permutations(values, length)), _MOST_ARRAYS + 1))
    size = sum(map(len, arrays)) * max((len(str(value)) for value in values), default=0)
    effort.spend(len(arrays) + min(4 * size, _MOST_CHARACTERS))
    if not 0 < len(arrays) <= _MOST_ARRAYS or size > _MOST_CHARACTERS:
        return None
    return [*map(list, arrays), *[None] * (node.get("type") != "array")]


def _values(node: Any, root: Schema, depth: int) -> list[Any] | None:
    """At least all that a schema allows, if that is little."""
    effort.spend(3)
    if not isinstance(node, dict) or depth > 2:
        return None
    if "const" in node:
        return [node["const"]]
    if isinstance(listed := node.get("enum"), list):
        return listed if len(listed) <= _MOST_ARRAYS else None
    if node.get("type") in ("boolean", "null"):
        return [True, False] if node["type"] == "boolean" else [None]
    low, high = node.get("minimum", node.get("exclusiveMinimum")), node.get("maximum", node.get("exclusiveMaximum"))
    if node.get("type") == "integer" and isinstance(low, int | float) and isinstance(high, int | float):
        span = range(math.ceil(low), math.floor(high) + 1)
        return None if span[_MOST_ARRAYS:] else list(span)
    if isinstance(branches := node.get("anyOf", node.get("oneOf")), list):
        found: list[Any] = []
        for branch in branches:
            if not (values := _values(branch, root, depth + 1)) or len(found := found + values) > _MOST_ARRAYS:
                return None
        return found
    return _values(referred(node, root), root, depth + 1)
