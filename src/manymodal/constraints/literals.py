"""Writes the grammar of a value that is spelled as Python, or with a marker for quotes.

Whatever this cannot spell out itself is left to llguidance as JSON, which the reader takes for any value.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from manymodal.constraints.branches import branches
from manymodal.constraints.delimited import ended_by, without_characters
from manymodal.constraints.lark import Lark, json_grammar, literal, spelled
from manymodal.constraints.schema_walk import Schema

ARGUMENT_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
WORDS = {"boolean": "/[Tt]rue|[Ff]alse/", "null": "/null|None/"}

_FREE_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_PYTHON_STRING = r"""/'([^'\\\n]|\\['"\\nrt])*'/"""
_NOT_BY_MEMBERS = {"patternProperties", "propertyNames", "minProperties", "maxProperties", "allOf", "enum", "const"}
_COMMA = '"," " "?'

# Writes one member: from the terminal of its key, the key if it is declared, and its schema.
Member = Callable[[str, str | None, Any], str]


def word_terminal(branch: Schema) -> str:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    if values is None or branch["type"] == "null":
        return WORDS[branch["type"]]
    return " | ".join(f'"{str(value).lower()}" | "{value}"' for value in values if isinstance(value, bool))


class Literals:
    def __init__(self, lark: Lark, root: Schema, marker: str, *, sorts_keys: bool) -> None:
        """With no marker, strings are Python's."""
        self._lark, self._root, self._marker, self._sorts_keys = lark, root, marker, sorts_keys

    def members(self, schema: Schema, joiner: str, member: Member) -> str:
        """An object's members, without its brackets. `joiner` is a terminal."""
        if found := sorted(schema.keys() & _NOT_BY_MEMBERS):
            raise ValueError(f"'{found[0]}' is not supported for a call's arguments in this model's syntax")
        required, others = schema.get("required", ()), schema.get("additionalProperties", True)
        properties = {name: part for name, part in schema.get("properties", {}).items() if part is not False}
        properties |= {name: others for name in required if name not in properties}
        joined = self._lark.terminal(joiner)
        # What may follow if no member has been written yet, and if one has.
        first = later = ""
        if others is not False:
            named = " | ".join(json.dumps(name) for name in {**schema.get("properties", {}), **properties})
            extra = self._lark.rule(member(f"({_FREE_KEY} & ~({named}))" if named else _FREE_KEY, None, others))
            first, later = f"({extra} ({joined} {extra})*)?", f"({joined} {extra})*"
        for name in reversed(sorted(properties, key=str.lower) if self._sorts_keys else list(properties)):
            written = self._lark.rule(member(literal(name), name, properties[name]))
            skipped = "" if name in required else " | " + (first or '""')
            first = self._lark.rule(f"{written} {later}{skipped}")
            later = self._lark.rule(f"({joined} {written}){'?' * (name not in required)} {later}")
        return first or '""'

    def value(self, schema: Any) -> str:
        return self._lark.recursive_rule(json.dumps([id(self._root), schema]), lambda: self._choices(schema))

    def as_json(self, alternatives: list[Schema]) -> str:
        """But for true, false and null, which may also be spelled as in Python."""
        if not alternatives:
            raise ValueError("an argument has no possible value")
        words = [word_terminal(branch) for branch in alternatives if branch["type"] in WORDS and "allOf" not in branch]
        others = [branch for branch in alternatives if branch["type"] not in WORDS or "allOf" in branch]
        choices = [self._lark.terminal(" | ".join(words))] * bool(words)
        return " | ".join(choices + ([self._json({"anyOf": others})] if others else []))

    def any_of(self, alternatives: list[Schema]) -> str:
        choices, as_json, kinds = [], [], Counter(branch["type"] for branch in alternatives)
        for branch in alternatives:
            is_string = branch["type"] == "string"
            try:  # llguidance cannot follow two JSON grammars at once, which two objects would lead to
                own = self._string(branch) if is_string else self._collection(branch) * (kinds[branch["type"]] == 1)
            except ValueError:
                own = ""
            choices += [own] * bool(own)
            as_json += [branch] * (not own or (is_string and not self._marker))
        return " | ".join(choices + ([self.as_json(as_json)] if as_json or not choices else []))

    def _choices(self, schema: Any) -> str:
        try:
            alternatives = branches(schema, self._root)
        except ValueError:
            return self._json(schema)
        return self.any_of(alternatives)

    def _string(self, branch: Schema) -> str:
        if self._marker:
            return f"{literal(self._marker)} {self._lark.lazy(ended_by(branch, self._marker))}"
        limited = " ".join([literal("'"), without_characters(branch, "'\\\n"), literal("'")])
        return self._lark.terminal(_PYTHON_STRING if len(branch) == 1 else limited)

    def _collection(self, branch: Schema) -> str:
        if branch["type"] == "object":
            # Python's keys are quoted, so a dictionary of any keys is better written as JSON.
            if not self._marker and not branch.get("properties"):
                return ""
            return f'"{{" ({self.members(branch, _COMMA, self._member)}) "}}"'
        least, most, items = branch.get("minItems", 0), branch.get("maxItems"), branch.get("items", True)
        is_simple = branch.keys() <= {"type", "items", "minItems", "maxItems"} and most != 0
        if branch["type"] != "array" or not is_simple or not (items is True or isinstance(items, dict)):
            return ""
        item, comma = self.value(items), self._lark.terminal(_COMMA)
        more = "" if most == 1 else f"({comma} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return f'"[" ({item} {more}){"?" * (least == 0)} "]"'

    def _member(self, key_terminal: str, key: str | None, schema: Any) -> str:
        if key is not None and not key.isidentifier():
            key_terminal = literal(json.dumps(key, ensure_ascii=False))
        elif not self._marker:
            key_terminal = "(" + " | ".join(f"{literal(q)} {key_terminal} {literal(q)}" for q in "'\"") + ")"
        return f"{self._lark.terminal(key_terminal + ' ' + spelled(':') + ' / ?/')} {self.value(schema)}"

    def _json(self, schema: Mapping[str, Any]) -> str:
        """A part of the schema as a document of its own, so its references need a copy of the whole."""
        if '"$ref"' in json.dumps(schema):
            whole = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}
            text = json.dumps({"allOf": [schema], "$defs": {"whole": whole}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/whole'))
        return self._lark.embed(json_grammar(schema, ARGUMENT_SPACING))
