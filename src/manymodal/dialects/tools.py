"""Checks a request's tools, which every dialect first puts in the shape of OpenAI's chat API."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest
from manymodal.core.request import ToolChoice, tool_name
from manymodal.dialects.reply import Json

IGNORED_TOOLS_HEADER = "x-manymodal-ignored-tools"

_NAME = re.compile(r"[^\x00-\x20\x7f](?:[^\x00-\x1f\x7f]{0,254}[^\x00-\x20\x7f])?")


def function_tool(fields: Mapping[str, Any]) -> Json:
    """From a tool whose fields lie flat. Their order is kept, since a template prints it."""
    kept = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {k: v for k, v in fields.items() if k in kept and v not in (None, False)}}


def ignored_tools_header(types: Sequence[str]) -> dict[str, str]:
    """Tools that only a provider can run are left out, and this says so."""
    listed = ", ".join(dict.fromkeys(re.sub(r"[^\w.-]", "?", kind[:64], flags=re.ASCII) for kind in types[:32]))
    return {IGNORED_TOOLS_HEADER: listed} if types else {}


def check_size(definition: Any, param: str) -> None:
    try:
        size = len(json.dumps(definition, allow_nan=False))
    except ValueError:
        raise InvalidRequest(f"{param} holds a number that is not finite.", param) from None
    if size > limits.SCHEMA_BYTES:
        raise InvalidRequest(f"{param} takes {size} bytes of JSON; the limit is {limits.SCHEMA_BYTES}.", param)


def checked_tools(tools: Sequence[Json], param: str) -> tuple[Json, ...]:
    if len(tools) > limits.TOOLS:
        raise InvalidRequest(f"The request has {len(tools)} tools; the limit is {limits.TOOLS}.", param)
    check_size(tools, param)
    names = set()
    for index, tool in enumerate(tools):
        function = tool.get("function")
        name = (function.get("name_for_model") or function.get("name")) if isinstance(function, dict) else None
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InvalidRequest(f"{param}[{index}] must be a function with a 'name' of one short line.", param)
        if not isinstance(tool["function"].get("parameters"), dict | list | None):
            raise InvalidRequest(f"The parameters of the tool '{name}' must be a JSON schema.", param)
        if name in names:
            raise InvalidRequest(f"Two tools are both named '{name}'.", param)
        names.add(name)
    return tuple(tools)


def tool_choice(
    tools: Sequence[Json],
    mode: Literal["auto", "none", "required"],
    only: Sequence[Any] = (),
    *,
    parallel: bool,
    param: str = "tool_choice",
) -> ToolChoice:
    declared = set(map(tool_name, tools))
    for name in only:
        if not isinstance(name, str) or name not in declared:
            raise InvalidRequest(f"{param} names '{str(name)[:100]}', which is not one of the request's tools.", param)
    if mode == "required" and not tools:
        raise InvalidRequest(f"{param} asks for a call, but the request has no tools.", param)
    return ToolChoice(mode, tuple(only), parallel)


def openai_tool_choice(tools: Sequence[Json], given: Any, *, parallel: bool, param: str = "tool_choice") -> ToolChoice:
    """In the nested spelling of chat, or the flat one of Responses and `function_call`."""
    if given in ("auto", "none", "required"):
        return tool_choice(tools, given, parallel=parallel, param=param)
    if isinstance(given, dict) and given.get("type") == "allowed_tools":
        allowed = given.get("allowed_tools") or given
        mode, listed = (allowed.get("mode"), allowed.get("tools")) if isinstance(allowed, dict) else (None, None)
        if mode in ("auto", "required") and listed and isinstance(listed, list):
            return tool_choice(tools, mode, list(map(_name_in, listed)), parallel=parallel, param=param)
    elif name := _name_in(given):
        return tool_choice(tools, "required", [name], parallel=False, param=param)
    raise InvalidRequest(f"{param} must be 'auto', 'none', 'required', a named function or allowed_tools.", param)


def _name_in(choice: Any) -> Any:
    named = (choice.get("function") or choice) if isinstance(choice, dict) else None
    return named.get("name") if isinstance(named, dict) else None
