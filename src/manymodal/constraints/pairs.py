"""Writes the grammar of arguments that are written one by one, as tags or as Python."""

from collections.abc import Set
from typing import Any

from manymodal.constraints.branches import branches
from manymodal.constraints.delimited import ended_by, without_characters
from manymodal.constraints.lark import ANY_SPACE, ANY_TEXT, Lark, literal, spelled
from manymodal.constraints.literals import WORDS, Literals, word_terminal
from manymodal.constraints.schema_walk import Schema
from manymodal.core.call_syntax import KEY, PairSyntax
from manymodal.parsing.calls.argument_types import Expected, value_types
from manymodal.parsing.calls.pairs import is_readable_key, value_ends
from manymodal.parsing.lexemes import leading_space

_NUMBERS = {"number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/", "integer": "/-?(0|[1-9][0-9]*)/"}
_STARTS = {"number": "/[0-9-]/", "array": r"/[\[(]/", "object": r"/\{/"}


def _is_word(branch: Schema) -> bool:
    return branch["type"] in WORDS or (branch["type"] in _NUMBERS and len(branch) == 1)


class PairsGrammar:
    def __init__(self, lark: Lark, root: Schema, pairs: PairSyntax, tail: str) -> None:
        self._lark, self._root, self._pairs, self._tail = lark, root, pairs, tail
        self._literals = Literals(lark, root, "" if pairs.is_python else pairs.quote, sorts_keys=pairs.sorts_keys)

    def rule(self) -> str:
        objects = [branch for branch in branches(self._root, self._root) if branch["type"] == "object"]
        if not objects:
            raise ValueError("arguments must be an object")
        joiner = spelled(self._pairs.joiner)
        return self._lark.rule(" | ".join(self._literals.members(one, joiner, self._argument) for one in objects))

    def _argument(self, key_terminal: str, key: str | None, schema: Any) -> str:
        pairs, terminal = self._pairs, self._lark.terminal
        if KEY in pairs.value_opener + pairs.value_closer and key is None:
            key_terminal = literal(key := "value")  # a grammar cannot repeat a free key in its closing tag
        if key is not None and not is_readable_key(key, pairs):
            raise ValueError(f"the name '{key[:100]}' cannot be written in this model's syntax")
        opener, string_opener, closer = (
            part.replace(KEY, key or "") for part in (pairs.value_opener, pairs.string_opener, pairs.value_closer)
        )
        named, closed = f"{spelled(pairs.key_opener)} {key_terminal}", terminal(spelled(closer))
        if pairs.quote:
            return f"{terminal(f'{named} {spelled(opener)}')} {self._literals.value(schema)} {closed}"

        others = branches(schema, self._root)
        strings, others = ([b for b in others if (b["type"] == "string") is wanted] for wanted in (True, False))
        rivals = set() if string_opener else self._rivals(key or "", schema)
        choices = []
        if strings:
            # A lexer that is reading text cannot stop at a word, so words and plain numbers join its terminal.
            words = [branch for branch in others if rivals and _is_word(branch)]
            others = [branch for branch in others if branch not in words]
            text = self._text(strings, words, others, rivals, closer)
            choices.append(f"{terminal(f'{named} {spelled(string_opener or opener)}')} {text}")
        if others or not choices:
            values = self._literals.any_of(others) if pairs.prints_python else self._literals.as_json(others)
            choices.append(f"{terminal(f'{named} {spelled(opener)}')} ({values}) {closed}")
        return " | ".join(choices)

    def _rivals(self, key: str, schema: Any) -> Set[str]:
        """The other types that the reader could take this argument's text for."""
        expected = Expected.of(self._root, key)
        if expected.strings and "string" not in value_types(schema, self._root):
            raise ValueError(f"'{key[:100]}' is a string in only some branches, which this model's syntax cannot show")
        return expected.types - {"string"}

    def _text(
        self, strings: list[Schema], words: list[Schema], others: list[Schema], rivals: Set[str], closer: str
    ) -> str:
        """Raw text with its closer. It must not read as a value of a rival type, unless that would be valid too."""
        marker, pad = closer.strip() or closer, leading_space(closer) if closer.strip() else ""
        ending = f"{literal(pad)}{'?' * bool(pad)} {literal(marker)}"
        closed = f"{literal(marker)} {ANY_TEXT}" if marker else ""
        begun = {"array", "object", *(branch["type"].replace("integer", "number") for branch in others)}
        barred = [
            f"{_STARTS[kind]} {ANY_TEXT}" if kind in begun else f"{(WORDS | _NUMBERS)[kind]} {ANY_SPACE} {closed}"
            for kind in sorted(rivals - {branch["type"] for branch in words if len(branch) == 1})
        ]
        choices = [f"({_NUMBERS.get(branch['type']) or word_terminal(branch)}) {ending}" for branch in words]
        for branch in strings:
            if marker:
                text = ended_by(branch, marker, pad)
            else:
                ends = value_ends(self._pairs, self._tail)
                text = without_characters(branch, "".join(end[0] + end.strip()[:1] for end in ends))
            is_listed = bool(branch.keys() & {"enum", "const"})  # which the reader looks for first
            choices.append(f"({text} & ~({ANY_SPACE} ({' | '.join(barred)})))" if barred and not is_listed else text)
        return (self._lark.lazy if marker else self._lark.terminal)(" | ".join(choices))
