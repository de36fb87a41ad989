"""Fills in the optional fields of a tool, for templates that fail without them."""

from collections.abc import Mapping
from typing import Any


def completed(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = {key: value for key, value in tool["function"].items() if value is not None}
    parameters = function.get("parameters", {})
    if isinstance(parameters, dict):
        parameters = _described({"type": "object", "properties": {}, "required": []} | parameters)
    return {
        **tool,
        "type": "function",
        "function": function | {"description": "", **function, "parameters": parameters},
    }


def _described(schema: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(properties := schema.get("properties"), dict):
        return schema
    described = {
        name: _described(part | {"description": part.get("description") or ""}) if isinstance(part, dict) else part
        for name, part in properties.items()
    }
    return schema | {"properties": described}
