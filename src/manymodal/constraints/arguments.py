"""Writes the grammar of a call's arguments: a JSON object, or pairs in a model's own tags, quotes or Python."""

import json
from collections.abc import Callable, Mapping, Set
from typing import Any

from manymodal.constraints.branches import Schema, branches
from manymodal.constraints.lark import ANY_SPACE, ANY_TEXT, Lark, json_grammar, literal, spelled
from manymodal.constraints.raw_strings import raw_string_terminal
from manymodal.core.call_syntax import KEY, PairSyntax
from manymodal.parsing.calls.argument_types import argument_types
from manymodal.parsing.calls.pairs import is_readable_key
from manymodal.parsing.lexemes import leading_space

ARGUMENT_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
_WORDS = {"boolean": "/[Tt]rue|[Ff]alse/", "null": "/null|None/"}
_PLAIN = _WORDS | {"number": _NUMBER, "integer": "/-?(0|[1-9][0-9]*)/"}
_STARTS = {"number": "/[0-9-]/", "array": r"/[\[(]/", "object": r"/\{/"}
_FREE_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_PYTHON_STRING = r"""/'([^'\\\n]|\\['"\\nrt])*'/"""
_NEEDS_NO_ESCAPE = r"/[^'\\\n]*/"
_NOT_BY_PAIRS = {"patternProperties", "propertyNames", "minProperties", "maxProperties", "allOf", "enum", "const"}

# Writes one member: from the terminal of its key, the key if it is declared, and its schema.
Member = Callable[[str, str | None, Any], str]


def arguments_rule(lark: Lark, narrowed: Schema, pairs: PairSyntax | None) -> str:
    if pairs is None:
        return lark.embed(json_grammar(narrowed, ARGUMENT_SPACING))
    return _Pairs(lark, narrowed, pairs).rule()


def _ended_by(text: str, marker: str) -> str:
    """The text and then the marker, which it must not hold."""
    return f"(({text} {literal(marker)}) & ~({ANY_TEXT} {literal(marker)} /(?s:.+)/))"


def _is_plain(branch: Schema) -> bool:
    return branch.keys() == {"type"} and branch["type"] in _PLAIN


class _Pairs:
    """Whatever this cannot spell out itself is left to llguidance as JSON, which the reader takes for any value."""

    def __init__(self, lark: Lark, root: Schema, pairs: PairSyntax) -> None:
        self._lark, self._root, self._pairs = lark, root, pairs

    def rule(self) -> str:
        objects = [branch for branch in branches(self._root, self._root) if branch["type"] == "object"]
        if not objects:
            raise ValueError("arguments must be an object")
        return self._lark.rule(" | ".join(self._members(one, self._pairs.joiner, self._argument) for one in objects))

    def _members(self, schema: Schema, joiner: str, member: Member) -> str:
        if found := sorted(schema.keys() & _NOT_BY_PAIRS):
            raise ValueError(f"'{found[0]}' is not supported for a call's arguments in this model's syntax")
        required, others = schema.get("required", ()), schema.get("additionalProperties", True)
        properties = {name: part for name, part in schema.get("properties", {}).items() if part is not False}
        properties |= {name: others for name in required if name not in properties}
        joined = self._lark.terminal(spelled(joiner))
        # What may follow if no member has been written yet, and if one has.
        first = later = ""
        if others is not False:
            named = " | ".join(json.dumps(name) for name in {**schema.get("properties", {}), **properties})
            extra = self._lark.rule(member(f"({_FREE_KEY} & ~({named}))" if named else _FREE_KEY, None, others))
            first, later = f"({extra} ({joined} {extra})*)?", f"({joined} {extra})*"
        for name in reversed(sorted(properties, key=str.lower) if self._pairs.sorts_keys else list(properties)):
            written = self._lark.rule(member(literal(name), name, properties[name]))
            skipped = "" if name in required else " | " + (first or '""')
            first = self._lark.rule(f"{written} {later}{skipped}")
            later = self._lark.rule(f"({joined} {written}){'?' * (name not in required)} {later}")
        return first or '""'

    def _argument(self, key_terminal: str, key: str | None, schema: Any) -> str:
        pairs, terminal = self._pairs, self._lark.terminal
        if KEY in pairs.value_opener + pairs.value_closer and key is None:
            key_terminal = literal(key := "value")  # a grammar cannot repeat a free key in its closing tag
        if key is not None and not is_readable_key(key, pairs):
            raise ValueError(f"the name '{key[:100]}' cannot be written in this model's syntax")
        opener, string_opener, closer = (
            part.replace(KEY, key or "") for part in (pairs.value_opener, pairs.string_opener, pairs.value_closer)
        )
        named = f"{spelled(pairs.key_opener)} {key_terminal}"
        if pairs.quote:
            return f"{terminal(f'{named} {spelled(opener)}')} {self._literal(schema)} {terminal(spelled(closer))}"
        rivals = set() if string_opener else argument_types(self._root, key or "") - {"string"}
        texts, others = self._raw(schema, closer, rivals)
        choices = [f"{terminal(f'{named} {spelled(string_opener or opener)}')} {texts}"] if texts else []
        if others:
            choices.append(f"{terminal(f'{named} {spelled(opener)}')} ({others}) {terminal(spelled(closer))}")
        return " | ".join(choices)

    def _raw(self, schema: Any, closer: str, rivals: Set[str]) -> tuple[str, str]:
        """The terminal of raw text with its closer, and the other values. Text must not read as one of the rivals."""
        every = branches(schema, self._root)
        strings = [raw_string_terminal(branch) for branch in every if branch["type"] == "string"]
        others = [branch for branch in every if branch["type"] != "string"]
        if not strings:
            return "", self._scalars_and_json(others)
        text = f"({' | '.join(strings)})"
        if rivals:
            # A lexer that is reading text cannot stop at a word, so plain words and numbers join its terminal.
            words = [self._word(branch) for branch in others if _is_plain(branch) or branch["type"] in _WORDS]
            others = [branch for branch in others if not (_is_plain(branch) or branch["type"] in _WORDS)]
            begun = {"array", "object", *(branch["type"].replace("integer", "number") for branch in others)}
            barred = [
                f"{_STARTS[kind]} {ANY_TEXT}" if kind in begun else f"{_PLAIN[kind]} {ANY_SPACE}"
                for kind in sorted(rivals)
            ]
            unmistakable = f"({text} & ~({ANY_SPACE} ({' | '.join(barred)})))"
            text = f"({' | '.join([unmistakable, *words])})"
        if (marker := closer.strip()) and (pad := leading_space(closer)):
            text = f"({text} {literal(pad)} | ({text} & ~({ANY_TEXT} {literal(pad)})))"
        return self._lark.terminal(_ended_by(text, marker or closer)), self._scalars_and_json(others) if others else ""

    def _word(self, branch: Schema) -> str:
        values = [branch["const"]] if "const" in branch else branch.get("enum")
        if values is None or branch["type"] == "null":
            return _PLAIN[branch["type"]]
        return " | ".join(f'"{str(value).lower()}" | "{value}"' for value in values if isinstance(value, bool))

    def _scalars_and_json(self, alternatives: list[Schema]) -> str:
        if not alternatives:
            raise ValueError("an argument has no possible value")
        words = [self._word(branch) for branch in alternatives if branch["type"] in _WORDS and "allOf" not in branch]
        others = [branch for branch in alternatives if branch["type"] not in _WORDS or "allOf" in branch]
        choices = [self._lark.terminal(" | ".join(words))] * bool(words)
        return " | ".join(choices + ([self._json({"anyOf": others})] if others else []))

    def _literal(self, schema: Any) -> str:
        """A value in a syntax that quotes its strings."""
        key = json.dumps([id(self), schema])
        return self._lark.recursive_rule(key, lambda: self._literal_choices(schema))

    def _literal_choices(self, schema: Any) -> str:
        try:
            every = branches(schema, self._root)
        except ValueError:
            return self._json(schema)
        choices, as_json = [], []
        for branch in every:
            try:
                own = self._in_own_quotes(branch)
            except ValueError:
                own = ""
            choices += [own] * bool(own)
            as_json += [branch] * (self._pairs.is_python or not own)
        return " | ".join(choices + ([self._scalars_and_json(as_json)] if as_json or not choices else []))

    def _in_own_quotes(self, branch: Schema) -> str:
        quote, kind, terminal = self._pairs.quote, branch["type"], self._lark.terminal
        if self._pairs.is_python:
            if kind != "string":
                return ""
            limited = " ".join([literal("'"), f"({raw_string_terminal(branch)} & {_NEEDS_NO_ESCAPE})", literal("'")])
            return terminal(_PYTHON_STRING if len(branch) == 1 else limited)
        if kind == "string":
            return terminal(f"{literal(quote)} {_ended_by(raw_string_terminal(branch), quote)}")
        if kind == "object":
            return f'"{{" ({self._members(branch, ",", self._nested_member)}) "}}"'
        if kind == "array" and branch.keys() <= {"type", "items", "minItems", "maxItems"}:
            return self._array(branch)
        return ""

    def _nested_member(self, key_terminal: str, key: str | None, schema: Any) -> str:
        if key is not None and not key.isidentifier():
            key_terminal = literal(json.dumps(key, ensure_ascii=False))
        return f"""{self._lark.terminal(f'{key_terminal} ":"')} {self._literal(schema)}"""

    def _array(self, schema: Schema) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or not isinstance(items := schema.get("items", True), dict | bool) or items is False:
            return ""
        item = self._literal(items)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"?" * (least == 0)} "]"'

    def _json(self, schema: Mapping[str, Any]) -> str:
        """A part of the schema as a document of its own, so its references need a copy of the whole."""
        if '"$ref"' in json.dumps(schema):
            whole = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}
            text = json.dumps({"allOf": [schema], "$defs": {"whole": whole}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/whole'))
        return self._lark.embed(json_grammar(schema, ARGUMENT_SPACING))
