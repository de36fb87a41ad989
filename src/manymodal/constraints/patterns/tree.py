"""A parsed pattern, and how it is written for llguidance."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]  # of code points: inclusive, sorted and apart
LAST_CODE_POINT = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)


@dataclass(frozen=True, eq=False)
class Chars:
    """One character of a class. `ranges` is None where it would take Unicode's tables to list them."""

    source: str
    ranges: Ranges | None


@dataclass(frozen=True, eq=False)
class Concat:
    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Either:
    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    body: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Look:
    body: "Node"
    behind: bool
    negated: bool


Node = Chars | Concat | Either | Repeat | Look


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Half of a surrogate pair is no character, so it is on neither side."""
    gaps, start = [], 0
    for low, high in [*sorted([*ranges, _SURROGATES]), (LAST_CODE_POINT + 1, 0)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


def _escaped(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
    return f"\\u{{{code:x}}}"


def listed(ranges: Iterable[tuple[int, int]]) -> str:
    """What goes between a class's brackets."""
    return "".join(_escaped(low) + f"-{_escaped(high)}" * (high > low) for low, high in ranges)


def chars(ranges: Iterable[tuple[int, int]]) -> Chars:
    others = complement(ranges)
    own = complement(others)
    if not (own and others):
        return Chars(f"[{'^' * (not own)}{listed([(0, LAST_CODE_POINT)])}]", own)
    if len(own) == 1 and own[0][0] == own[0][1]:
        return Chars(listed(own), own)
    return Chars(min(f"[{listed(own)}]", f"[^{listed(others)}]", key=len), own)


def concat(*parts: Node) -> Concat:
    return Concat(tuple(inner for part in parts for inner in (part.parts if isinstance(part, Concat) else [part])))


ANY = chars([(0, LAST_CODE_POINT)])
ANY_TEXT = Repeat(ANY, 0, None)
START = Look(ANY, behind=True, negated=True)
END = Look(ANY, behind=False, negated=True)


def descendants(node: Node) -> Iterator[Node]:
    waiting = [node]
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, Concat | Either):
            waiting += node.parts
        elif isinstance(node, Repeat | Look):
            waiting.append(node.body)


def written(node: Node) -> str:
    """In syntax that means the same to Rust and to JavaScript. Lookaround is left out."""
    match node:
        case Chars(source):
            return source
        case Concat(parts):
            return "".join(map(written, parts))
        case Either(parts):
            return f"(?:{'|'.join(map(written, parts))})"
        case Repeat(body, least, most):
            signs = {(0, None): "*", (1, None): "+", (0, 1): "?", (least, least): f"{{{least}}}"}
            sign = signs.get((least, most), f"{{{least},{most or ''}}}")
            return written(body) + sign if isinstance(body, Chars | Either) else f"(?:{written(body)}){sign}"
    return ""
