"""Translates patterns. Every result has the form `^...$`, so it matches whole strings wherever it is used."""

import contextlib
import threading
from collections.abc import Callable

from cachetools import LRUCache, cached

from manymodal.constraints import effort
from manymodal.constraints.patterns import tree
from manymodal.constraints.patterns.automaton import without_lookaround
from manymodal.constraints.patterns.parser import parse
from manymodal.constraints.patterns.tree import ANY_TEXT, END, START, Concat, Either, Look, Node, concat

_LONGEST = 64 << 10
_MOST_LOOKAROUNDS = 16
_REMEMBERED_BYTES = 2 << 20

_Way = Callable[[str], list[str]]


def translate(pattern: str) -> list[str]:
    """Patterns that a string must all match. Each lookaround at an end becomes one, which keeps them small."""
    return _translated(pattern, _in_parts)


def translate_exactly(pattern: str) -> str:
    """For keys, where a narrower pattern would let other keys escape its rule."""
    return _translated(pattern, _in_one)[0]


def loosened(pattern: str) -> str:
    """A wider pattern, without the lookaround and backreferences."""
    return _translated(pattern, _loosely)[0]


def _translated(pattern: str, way: _Way) -> list[str]:
    try:
        if len(pattern) > _LONGEST:
            raise ValueError(f"it is longer than {_LONGEST} characters")
        _, *results = _remembered(pattern, way)
        effort.spend(sum(map(len, results)))
    except ValueError as error:
        raise ValueError(f"the pattern /{pattern[:100]}/ is not supported, since {error}") from None
    return results


@cached(LRUCache(_REMEMBERED_BYTES, lambda texts: 400 + sum(map(len, texts))), lock=threading.Lock())
def _remembered(pattern: str, way: _Way) -> list[str]:
    """An agent's tools come again every turn. The pattern leads the list, so that it counts towards the size."""
    effort.spend(15 * len(pattern))
    return [pattern, *way(pattern)]


def _in_parts(pattern: str) -> list[str]:
    main, *conditions = _conjuncts(parse(pattern))
    return [_whole(main), *map(_condition, conditions)]


def _condition(node: Node) -> str:
    """As a DFA if that is short, since llguidance runs out of fuel on an intersection of several like `.*[0-9].*`."""
    plain = _whole(node)
    with contextlib.suppress(ValueError):
        deterministic = f"^{without_lookaround(_padded(_padded(node, START), END))}$"
        return deterministic if len(deterministic) < 3 * len(plain) else plain
    return plain


def _in_one(pattern: str) -> list[str]:
    return [_whole(parse(pattern))]


def _loosely(pattern: str) -> list[str]:
    return [f"^{tree.written(_padded(_padded(parse(pattern, loosely=True), START), END))}$"]


def _conjuncts(node: Node) -> list[Node]:
    parts = list(concat(node).parts)
    leading, trailing = [], []
    while parts and (parts[0] is START or _looks(parts[0], behind=False)):
        leading.append(parts.pop(0))
    while parts and (parts[-1] is END or _looks(parts[-1], behind=True)):
        trailing.append(parts.pop())
    if END not in trailing:
        parts, trailing = parts + trailing[::-1], []
    if len(leading + trailing) > _MOST_LOOKAROUNDS:
        raise ValueError("it has too many lookarounds")
    # A pattern that opens with a lookahead is matched from the start, which narrows it if it has no ^.
    found: list[Node] = [concat(*[START][: len(leading)], *parts, *[END][: len(trailing)])]
    for look in leading + trailing:
        if isinstance(look, Look) and look not in (START, END):
            body = concat(look.body, END) if look.behind else concat(START, look.body)
            sought = concat(ANY_TEXT, body) if look.behind else look.body
            found.append(concat(START, Look(sought, behind=False, negated=True)) if look.negated else body)
    return found


def _looks(node: Node, *, behind: bool) -> bool:
    return isinstance(node, Look) and node.behind == behind and node not in (START, END)


def _whole(node: Node) -> str:
    node = _padded(_padded(node, START), END)
    has_lookaround = any(isinstance(one, Look) for one in tree.descendants(node))
    return f"^{without_lookaround(node) if has_lookaround else tree.written(node)}$"


def _padded(node: Node, anchor: Look) -> Node:
    """A search as a whole match: any text may lie beyond an end that has no anchor."""
    if isinstance(node, Either) and anchor in tree.descendants(node):
        return Either(tuple(_padded(part, anchor) for part in node.parts))
    if isinstance(node, Concat) and node.parts:
        if anchor is START:
            return concat(_padded(node.parts[0], anchor), *node.parts[1:])
        return concat(*node.parts[:-1], _padded(node.parts[-1], anchor))
    if node is anchor:
        return concat()
    return concat(ANY_TEXT, node) if anchor is START else concat(node, ANY_TEXT)
