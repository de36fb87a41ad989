"""The Responses API's kinds of tool, as the plain functions that a model is shown."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from manymodal.core.errors import InvalidRequest
from manymodal.dialects.reply import Json
from manymodal.dialects.tools import checked_tools, function_tool

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Origin(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool


def _as_function(tool: Json, name: str) -> Json:
    if tool["type"] == "function":
        return function_tool(tool | {"name": name})
    description, layout = str(tool.get("description") or ""), tool.get("format")
    if isinstance(layout, dict) and layout.get("definition"):
        description += f"\nThe input must follow this {layout.get('syntax')} grammar:\n{layout['definition']}"
    return function_tool({"name": name, "description": description.strip(), "parameters": _FREE_TEXT})


def _within(namespace: Json, member: Json) -> Json:
    described = (str(tool["description"]) for tool in (namespace, member) if tool.get("description"))
    return member | {"description": "\n".join(described) or None}


class Toolbox:
    def __init__(self, tools: Sequence[Json]) -> None:
        self.ignored: list[str] = []
        found: list[tuple[Json, str | None]] = []
        for index, tool in enumerate(tools):
            namespace = str(tool.get("name")) if tool.get("type") == "namespace" else None
            members = tool.get("tools") if namespace else [tool]
            for member in members if isinstance(members, list) else [None]:
                if not (isinstance(member, dict) and isinstance(member.get("type"), str)):
                    raise InvalidRequest(f"tools[{index}] must have a 'type', and a namespace its 'tools'.", "tools")
                if member["type"] not in ("function", "custom"):
                    self.ignored.append(member["type"])
                elif isinstance(member.get("name"), str):
                    found.append((_within(tool, member) if namespace else member, namespace))
                else:
                    raise InvalidRequest(f"tools[{index}] needs a 'name' beside its 'type'.", "tools")

        uses = Counter(tool["name"] for tool, _ in found)
        names = [f"{space}__{t['name']}" if space and uses[t["name"]] > 1 else t["name"] for t, space in found]
        pairs = list(zip(names, found, strict=True))
        self.functions = checked_tools([_as_function(tool, name) for name, (tool, _) in pairs], "tools")
        self.origins = {name: Origin(tool["name"], space, tool["type"] == "custom") for name, (tool, space) in pairs}

    def shown_name(self, name: str, namespace: str | None) -> str:
        qualified = f"{namespace}__{name}"
        return qualified if namespace and qualified in self.origins else name
