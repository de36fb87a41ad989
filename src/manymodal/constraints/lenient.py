"""Finds what can be enforced of a schema that is not strict."""

import hashlib
import json
import threading
import time
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache

from manymodal.constraints.cache import GrammarCache
from manymodal.constraints.schema import narrow
from manymodal.constraints.schema_repair import RULES, leave_out, repair
from manymodal.constraints.schema_walk import Schema, nodes

_SEARCH_SECONDS = 10
_MOST_NAMES = 32
_REMEMBERED_BYTES = 8 << 20
# Where rules clash, those that give an answer its shape are kept.
_SHAPE = {"type", "properties", "items", "prefixItems", "$ref", "anyOf", "allOf"}

_Rule = tuple[int, str]  # a node's place in the walk, and a keyword of it
_Found = tuple[str, tuple[str, ...]]

_known: LRUCache[bytes, _Found] = LRUCache(_REMEMBERED_BYTES, lambda found: len(found[0]) + 200 * (2 + len(found[1])))
_lock = threading.Lock()


def enforceable_part(
    schema: Mapping[str, Any], grammars: GrammarCache, deadline: float | None = None
) -> tuple[Schema, tuple[str, ...]]:
    """A copy that compiles once it is narrowed, and the paths of what was left out of it.

    A request's schemas may share a deadline, on `time.monotonic`. After it, a schema not seen before is left out whole.
    """
    try:
        text = json.dumps(schema)
    except RecursionError:
        return _outline(schema), ("*",)
    key = hashlib.sha256(text.encode()).digest()
    with _lock:
        found = _known.get(key)
    if found is None:
        if deadline is not None and time.monotonic() > deadline:
            return _outline(schema), ("*",)
        try:
            found = _Search(text, grammars).run()
        except RecursionError:
            found = json.dumps(_outline(schema)), ("*",)
        with _lock:
            if _known.getsizeof(found) <= _known.maxsize:
                _known[key] = found
    return json.loads(found[0]), found[1]


def _outline(schema: Mapping[str, Any]) -> Schema:
    return {"type": "object"} if schema.get("type") == "object" else {}


class _Search:
    """Only llguidance knows all that it refuses, so a schema that it refuses is built up again by bisection."""

    def __init__(self, text: str, grammars: GrammarCache) -> None:
        self._grammars, self._deadline = grammars, time.monotonic() + _SEARCH_SECONDS
        self._schema = json.loads(text)
        self._left_out = repair(self._schema)
        self._text = json.dumps(self._schema)

    def run(self) -> _Found:
        if not self._compiles(self._text):
            walked = list(nodes(self._schema))
            rules = [(at, keyword) for at, (_, node) in enumerate(walked) for keyword in node if keyword in RULES]
            # Whether a oneOf's branches overlap shows only when they are whole. Until then it is an anyOf.
            rules.sort(key=lambda rule: (rule[1] == "oneOf", rule[1] not in _SHAPE))
            omitted = set(rules)
            self._restore(rules, omitted)
            self._left_out += [walked[at][0] + keyword for at, keyword in rules if (at, keyword) in omitted]
            self._text = self._without(omitted)
            if omitted == set(rules):  # nothing has been seen to compile
                self._text = json.dumps(_outline(self._schema))
        return self._text, tuple(dict.fromkeys(self._left_out))[:_MOST_NAMES]

    def _restore(self, rules: list[_Rule], omitted: set[_Rule]) -> None:
        """These rules are known not to compile together with those restored so far."""
        if len(rules) < 2:
            return
        middle = len(rules) // 2
        for half in (rules[:middle], rules[middle:]):
            if time.monotonic() > self._deadline:
                return
            if self._compiles(self._without(omitted.difference(half))):
                omitted.difference_update(half)
            else:
                self._restore(half, omitted)

    def _without(self, omitted: set[_Rule]) -> str:
        schema = json.loads(self._text)
        for at, (_, node) in enumerate(list(nodes(schema))):
            for keyword in [keyword for keyword in node if (at, keyword) in omitted]:
                leave_out(node, keyword)
        return json.dumps(schema)

    def _compiles(self, text: str) -> bool:
        schema = json.loads(text)
        try:
            narrow(schema)
        except ValueError:
            return False
        return self._grammars.compiles(json.dumps({"grammars": [{"json_schema": schema}]}))
