"""Checks a request's tools, once they have the shape of OpenAI's chat API, and its choice among them."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest
from manymodal.core.request import ToolChoice, tool_name
from manymodal.dialects.reply import Json

_NAME = re.compile(r"[^\x00-\x20\x7f](?:[^\x00-\x1f\x7f]{0,254}[^\x00-\x20\x7f])?")


def check_size(definition: Any, param: str) -> None:
    try:
        size = len(json.dumps(definition, allow_nan=False))
    except ValueError:
        raise InvalidRequest(f"{param} holds a number that is not finite.", param) from None
    if size > limits.SCHEMA_BYTES:
        raise InvalidRequest(f"{param} takes {size} bytes of JSON; the limit is {limits.SCHEMA_BYTES}.", param)


def checked_tools(tools: Sequence[Json], param: str) -> tuple[Json, ...]:
    check_size(tools, param)
    for index, tool in enumerate(tools):
        if not _NAME.fullmatch(name := tool_name(tool)):
            raise InvalidRequest(f"{param}[{index}] must be a function with a 'name' of one short line.", param)
        if not isinstance(tool["function"].get("parameters"), dict | list | None):
            raise InvalidRequest(f"The parameters of the tool '{name}' must be a JSON schema.", param)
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


def openai_tool_choice(
    tools: Sequence[Json],
    given: Any,
    shown_name: Callable[[str, Any], str],
    *,
    parallel: bool,
    param: str = "tool_choice",
) -> ToolChoice:
    """In the nested spelling of chat, or the flat one of Responses and `function_call`."""

    def name_in(choice: Any) -> str | None:
        named = (choice.get("function") or choice.get("custom") or choice) if isinstance(choice, dict) else None
        name = named.get("name") if isinstance(named, dict) else None
        return shown_name(name, choice.get("namespace")) if isinstance(name, str) else None

    kind = given.get("type") if isinstance(given, dict) else given
    if kind in ("auto", "none", "required", "any"):  # clients that speak both APIs send Anthropic's form here too
        return tool_choice(tools, "required" if kind == "any" else kind, parallel=parallel, param=param)
    if isinstance(given, dict) and kind == "allowed_tools":
        allowed = given.get("allowed_tools") or given
        mode, listed = (allowed.get("mode"), allowed.get("tools")) if isinstance(allowed, dict) else (None, None)
        if mode in ("auto", "required") and listed and isinstance(listed, list):
            if names := [name_in(entry) for entry in listed if not _is_hosted(entry)]:
                return tool_choice(tools, mode, names, parallel=parallel, param=param)
            if mode == "auto":
                return ToolChoice("none")
            raise InvalidRequest(f"{param} requires a hosted tool, and this server runs none.", param)
    elif _is_hosted(given):
        raise InvalidRequest(f"{param} requires a hosted tool, and this server runs none.", param)
    elif name := name_in(given):
        return tool_choice(tools, "required", [name], parallel=False, param=param)
    raise InvalidRequest(f"{param} must be 'auto', 'none', 'required', a named function or allowed_tools.", param)


def _is_hosted(choice: Any) -> bool:
    return isinstance(choice, dict) and choice.get("type") not in (None, "function", "custom", "tool", "namespace")
