"""Collects the rules of one llguidance grammar."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from manymodal.core.call_syntax import FILLERS

ANY_TEXT = "/(?s:.*)/"
ANY_SPACE = r"/[\s\x1c-\x1f]*/"  # what the reader counts as whitespace
_FILLER = re.compile(f"([{''.join(FILLERS)}])")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def spelled(pattern: str) -> str:
    """A syntax's fixed text, with whatever its fillers allow."""
    pieces = _FILLER.split(pattern)
    return " ".join("/{}{{1,{}}}/".format(*FILLERS[piece]) if piece in FILLERS else literal(piece) for piece in pieces)


def lacking(*markers: str) -> str:
    return f"({ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(literal, markers))}) {ANY_TEXT}))"


class Lark:
    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._parts: list[dict[str, Any]] = []

    def terminal(self, body: str) -> str:
        """One lexeme. The lexer is greedy and never goes back, so text must share one with the marker that ends it."""
        return self._define("T", body, lambda: body) if body.strip() else ""

    def lazy(self, body: str) -> str:
        """A lexeme that ends at its first match."""
        return self._define("r", body, lambda: body, "[lazy]")

    def rule(self, body: str) -> str:
        return self._define("r", body, lambda: body)

    def recursive_rule(self, key: str, write: Callable[[], str]) -> str:
        """`write` may ask for this same key."""
        return self._define("n", key, write)

    def embed(self, grammar: str) -> str:
        """A whole grammar, as `source` or llguidance writes one."""
        if (name := self._names.get(grammar)) is None:
            (part,) = json.loads(grammar)["grammars"] if grammar.startswith("{") else [{"lark_grammar": grammar}]
            self._names[grammar] = name = f"part{len(self._parts)}"
            self._parts.append({**part, "name": name})
        return f"@{name}"

    def source(self, start: str) -> str:
        rules = [f"start: {start}", *(f"{name}: {body}" for name, body in self._definitions.items())]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *self._parts]})

    def _define(self, kind: str, key: str, write: Callable[[], str], options: str = "") -> str:
        if (name := self._names.get(kind + options + key)) is None:
            self._names[kind + options + key] = name = f"{kind}{len(self._names)}"
            self._definitions[name + options] = write()
        return name


def json_grammar(schema: Mapping[str, Any], spacing: Mapping[str, Any]) -> str:
    """For a schema that has been narrowed."""
    return json.dumps({"grammars": [{"json_schema": {**schema, "x-guidance": spacing}}]})
