"""Follows a `$ref` within one JSON schema."""

from typing import Any
from urllib.parse import unquote


def referred(node: dict[str, Any], root: Any) -> Any:
    """What a node's `$ref` points to, or None."""
    reference = node.get("$ref")
    return pointed_to(reference[1:], root) if isinstance(reference, str) and reference.startswith("#") else None


def pointed_to(pointer: str, found: Any) -> Any:
    first, *steps = unquote(pointer).split("/")
    for step in steps:
        if isinstance(found, list) and step.isdecimal() and len(step) < 10 and int(step) < len(found):
            found = found[int(step)]
        else:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict | bool) and not first else None
