"""The tools that a model is offered, from any dialect's shapes, as the plain functions that templates print."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest
from manymodal.core.notices import Notice
from manymodal.dialects.custom_tools import custom_as_function, has_unenforced_grammar
from manymodal.dialects.reply import Json
from manymodal.dialects.tools import checked_tools

# OpenAI's name, then those of Anthropic, MCP, Gemini and frameworks.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema", "schema")
_SHOWN_KEYS = ("name", "description", "parameters", "strict")
_MOST_CHANGES = 4 * limits.TOOLS
_MOST_IGNORED_NAMED = 32


class Origin(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool


class _Declared(NamedTuple):
    fields: Json  # flat
    as_printed: Json | None  # a tool in chat's shape is kept as sent, key order and all
    preface: str  # its namespace's description


def flat_tool(tool: Json, param: str = "tools") -> Json:
    """Its fields beside its type, with any schema under 'parameters'."""
    nested = next((key for key in ("function", "custom") if isinstance(tool.get(key), dict)), None)
    fields = {key: value for key, value in tool.items() if key != nested and value is not None}
    if nested:
        inner = {key: value for key, value in tool[nested].items() if value is not None}
        fields = inner | {key: value for key, value in fields.items() if key not in inner} | {"type": nested}
    if fields.get("type", "function") not in ("function", "custom"):
        return fields
    schemas = [fields[key] for key in _SCHEMA_KEYS if fields.get(key)]
    if any(schema != schemas[0] for schema in schemas):
        raise InvalidRequest("A tool has two different schemas. Give one, as 'parameters' or 'input_schema'.", param)
    if not schemas and isinstance(fields.get("properties"), dict):  # the schema's own keywords lie beside the name
        keywords = {key: value for key, value in fields.items() if key not in ("type", *_SHOWN_KEYS)}
        return fields | {"type": "function", "parameters": {"type": "object", **keywords}}
    if not schemas:
        return {"type": "function"} | fields
    renamed = (("parameters", schemas[0]) if key in _SCHEMA_KEYS else (key, value) for key, value in fields.items())
    return dict(renamed) | {"type": "function"}


def _is_in_chats_shape(tool: Json, flat: Json) -> bool:
    function = tool.get("function")
    return isinstance(function, dict) and all(function.get(key) == flat.get(key) for key in _SHOWN_KEYS)


def _function(declared: _Declared, name: str) -> Json:
    fields = declared.fields | {"name": name}
    if fields["type"] == "custom":
        fields = custom_as_function(fields)
    notes = [declared.preface, fields.get("description")]
    if examples := fields.get("input_examples"):
        notes.append(f"Example inputs: {json.dumps(examples, ensure_ascii=False)}")
    if any(notes):
        fields["description"] = "\n".join(str(note) for note in notes if note)
    return {"type": "function", "function": {k: v for k, v in fields.items() if k in _SHOWN_KEYS and v is not False}}


class Toolbox:
    """A conversation may add and withdraw tools. Make every change before reading what is on offer."""

    def __init__(self, tools: Sequence[Json], param: str = "tools") -> None:
        self._param = param
        self._declared: dict[tuple[str | None, str], _Declared] = {}
        self._withdrawn: set[tuple[str | None, str]] = set()
        self._ignored: dict[str, None] = {}
        self._changes = 0
        self.add(tools, param)

    def add(self, tools: Any, where: str) -> None:
        """A tool takes the place of an earlier one of its name."""
        added = set()
        for place, tool, space in self._members(tools, where):
            fields = flat_tool(tool, self._param)
            name, callers = fields.get("name_for_model") or fields.get("name"), fields.get("allowed_callers")
            if fields["type"] not in ("function", "custom"):
                self._ignored[str(fields["type"])] = None
                continue
            if not isinstance(name, str):
                raise InvalidRequest(f"{place} must be a function with a 'name' of one short line.", self._param)
            if isinstance(callers, list) and callers and "direct" not in callers:  # only hosted code may call it
                self._ignored[name] = None
                continue
            if (key := (space.get("name"), name)) in added:
                raise InvalidRequest(f"Two tools are both named '{name[:256]}'.", self._param)
            added.add(key)
            as_printed = tool if not space and _is_in_chats_shape(tool, fields) else None
            self._declared[key] = _Declared(fields, as_printed, str(space.get("description") or ""))
            self._withdrawn.discard(key)
            if len(self._declared) > limits.TOOLS:
                raise InvalidRequest(f"The request has too many tools; the limit is {limits.TOOLS}.", self._param)

    def offer(self, reference: Any, where: str, *, offered: bool) -> None:
        """Withdraws a tool or a namespace, or offers it again. One that is hosted was left out in any case."""
        self._changes += 1
        if self._changes > _MOST_CHANGES:
            raise InvalidRequest(f"The conversation changes its tools more than {_MOST_CHANGES} times.", where)
        if not isinstance(reference, dict):
            raise InvalidRequest(f"{where} must name each tool with an object that has its 'type' and 'name'.", where)
        kind, name = reference.get("type"), reference.get("name")
        if kind == "namespace":
            keys = {key for key in self._declared if key[0] == name}
        elif kind in ("function", "custom", "tool_reference"):
            keys = {key for key in self._declared if key == (reference.get("namespace"), name)}
        else:
            return
        self._withdrawn = self._withdrawn - keys if offered else self._withdrawn | keys

    def withdraw_all(self) -> None:
        self._withdrawn = set(self._declared)

    @cached_property
    def origins(self) -> dict[str, Origin]:
        """By the name that the model is shown, which holds the namespace only where names clash."""
        uses = Counter(name for _, name in self._declared)
        origins = {
            f"{space}__{name}" if space and uses[name] > 1 else name: Origin(name, space, fields["type"] == "custom")
            for (space, name), (fields, *_) in self._declared.items()
        }
        if len(origins) < len(self._declared):
            raise InvalidRequest("A tool has the name that is made for another, namespace__name.", self._param)
        return origins

    @cached_property
    def functions(self) -> tuple[Json, ...]:
        offered = self._offered()
        if sum(len(declared.preface) for declared in offered.values()) > limits.SCHEMA_BYTES:
            reason = f"A namespace's description counts for each tool in it; the limit is {limits.SCHEMA_BYTES} bytes."
            raise InvalidRequest(reason, self._param)
        return checked_tools([one.as_printed or _function(one, name) for name, one in offered.items()], self._param)

    @property
    def notices(self) -> list[Notice]:
        named = list(self._ignored)[:_MOST_IGNORED_NAMED]
        notices = [Notice("ignored-tools", re.sub(r"[^\w.-]", "?", kind[:64], flags=re.ASCII)) for kind in named]
        loose = (name for name, declared in self._offered().items() if has_unenforced_grammar(declared.fields))
        return notices + [Notice("unenforced", f"{name}: grammar") for name in loose]

    def shown_name(self, name: str, namespace: Any) -> str:
        qualified = f"{namespace}__{name}"
        return qualified if namespace and qualified in self.origins else name

    def _offered(self) -> dict[str, _Declared]:
        keys = {shown: (origin.namespace, origin.name) for shown, origin in self.origins.items()}
        return {shown: self._declared[key] for shown, key in keys.items() if key not in self._withdrawn}

    def _members(self, tools: Any, where: str) -> Iterator[tuple[str, Json, Json]]:
        """Each tool, with its place and its namespace."""
        for index, tool in enumerate(tools if isinstance(tools, list | tuple) else [None]):
            space = tool if isinstance(tool, dict) and tool.get("type") == "namespace" else {}
            members: Any = space.get("tools") if space else [tool]
            is_sound = isinstance(members, list) and all(isinstance(member, dict) for member in members)
            if not is_sound or not isinstance(space.get("name", None if space else ""), str):
                reason = f"{where}[{index}] must be a tool, or a namespace with a 'name' and 'tools'."
                raise InvalidRequest(reason, self._param)
            yield from ((f"{where}[{index}]", member, space) for member in members)
