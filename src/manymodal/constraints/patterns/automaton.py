"""Takes the lookaround out of a pattern, by building its DFA and writing that as a pattern again."""

from collections.abc import Iterator
from itertools import pairwise

from manymodal.constraints import effort
from manymodal.constraints.patterns import tree
from manymodal.constraints.patterns.tree import Chars, Concat, Either, Look, Node, Ranges, Repeat

_MOST_STEPS = 100_000
_MOST_STATES = 200
_LONGEST_PATTERN = 6000
_TOO_INTRICATE = "its lookaround is too intricate"

_Rest = tuple[tuple[Node, int], ...]  # what is still to match, each part with how often it has repeated
_Pending = frozenset[tuple["_State", bool]]  # lookaheads, each with whether it must fail
_State = frozenset[tuple[_Rest, _Pending]]
_Edges = dict[tuple[int, int], str]

_TAIL: _Rest = ((tree.ANY_TEXT, 0),)
_MATCHED = (_TAIL, frozenset[tuple[_State, bool]]())
_NO_CHARACTER = -1


def without_lookaround(node: Node) -> str:
    """A pattern for exactly the whole texts that `node` matches."""
    automaton = _Automaton(node)
    moves, accepting = automaton.explore()
    effort.spend(len(moves) ** 2 * (3 + len(automaton.alphabet) // 10))
    groups = _equivalent(moves, accepting)
    start, end = -1, -2
    edges: _Edges = {(start, groups[0]): ""}
    for group, state in {group: state for state, group in enumerate(groups)}.items():
        targets: dict[int, list[tuple[int, int]]] = {}
        for ranges, target in zip(automaton.alphabet, moves[state], strict=True):
            targets.setdefault(groups[target], []).extend(ranges)
        edges |= {(group, target): tree.chars(ranges).source for target, ranges in targets.items()}
        if accepting[state]:
            edges[group, end] = ""
    return _eliminated(edges, set(groups)).get((start, end), tree.chars(()).source)


def _holds(ranges: Ranges | None, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges or ())


class _Automaton:
    def __init__(self, node: Node) -> None:
        self._node, self._steps = node, 0
        nodes = list(tree.descendants(node))
        classes = {one.ranges for one in nodes if isinstance(one, Chars)}
        if None in classes:
            raise ValueError("it mixes lookaround with Unicode properties or (?i)")
        self._behind = {_one_character(one.body).ranges for one in nodes if isinstance(one, Look) and one.behind}
        bounds = {edge for ranges in {*classes, tree.ANY.ranges} for a, b in ranges or () for edge in (a, b + 1)}
        self._spend(len(bounds) * len(classes))
        alike: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
        for low, after in pairwise(sorted(bounds)):
            if _holds(tree.ANY.ranges, low):
                alike.setdefault(tuple(_holds(ranges, low) for ranges in classes), []).append((low, after - 1))
        self.alphabet = list(alike.values())  # characters that the pattern cannot tell apart are one letter

    def explore(self) -> tuple[list[list[int]], list[bool]]:
        """Each state's target for each letter, and whether it accepts. A state remembers the character before it."""
        letters = [ranges[0][0] for ranges in self.alphabet]
        looks = {code: tuple(_holds(ranges, code) for ranges in self._behind) for code in letters}
        stand_in = {look: code for code, look in looks.items()}
        states = [(_starting(((self._node, 0),)), _NO_CHARACTER)]
        numbers, moves = {states[0]: 0}, []
        for state, before in states:
            targets = [(self._after(state, before, code), stand_in[looks[code]]) for code in letters]
            for target in targets:
                if numbers.setdefault(target, len(states)) == len(states):
                    states.append(target)
            if len(states) > _MOST_STATES:
                raise ValueError(_TOO_INTRICATE)
            moves.append([numbers[target] for target in targets])
        return moves, [self._accepts(*state) for state in states]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        effort.spend(3 * steps)
        if self._steps > _MOST_STEPS:
            raise ValueError(_TOO_INTRICATE)

    def _accepts(self, state: _State, before: int) -> bool:
        return any(
            not rest and all(self._accepts(ahead, before) != negated for ahead, negated in pending)
            for rest, pending in self._ready(state, before)
        )

    def _after(self, state: _State, before: int, code: int) -> _State:
        threads = set()
        for rest, pending in self._ready(state, before):
            if rest and isinstance(first := rest[0][0], Chars) and _holds(first.ranges, code):
                moved = [(self._after(ahead, before, code), negated) for ahead, negated in pending]
                undecided = {(ahead, negated) for ahead, negated in moved if ahead and _MATCHED not in ahead}
                if all((ahead, negated) in undecided or bool(ahead) != negated for ahead, negated in moved):
                    threads.add((rest[1:], frozenset(undecided)))
        return frozenset([_MATCHED] if _MATCHED in threads else threads)

    def _ready(self, state: _State, before: int) -> Iterator[tuple[_Rest, _Pending]]:
        """The state's threads, each run on until it needs a character or has ended."""
        waiting, seen = list(state), set()
        while waiting:
            if (thread := waiting.pop()) in seen:
                continue
            seen.add(thread)
            rest, pending = thread
            self._spend(1 + len(rest) // 16)
            node, count = rest[0] if rest else (None, 0)
            match node:
                case Concat(parts):
                    waiting.append((tuple((part, 0) for part in parts) + rest[1:], pending))
                case Either(parts):
                    waiting += [(((part, 0), *rest[1:]), pending) for part in parts]
                case Repeat(body, least, most):
                    if count >= least:
                        waiting.append((rest[1:], pending))
                    if count != most:
                        again = (node, min(count + 1, least) if most is None else count + 1)
                        waiting.append((((body, 0), again, *rest[1:]), pending))
                case Look(body, True, negated):
                    if _holds(_one_character(body).ranges, before) != negated:
                        waiting.append((rest[1:], pending))
                case Look(body, False, negated):
                    waiting.append((rest[1:], pending | {(_starting(((body, 0), *_TAIL)), negated)}))
                case _:
                    yield thread


def _starting(rest: _Rest) -> _State:
    return frozenset([(rest, frozenset())])


def _one_character(body: Node) -> Chars:
    (only, *more) = (body.parts if isinstance(body, Concat) else ()) or (body,)
    if more or not isinstance(only, Chars):
        raise ValueError("it looks behind by more than one character")
    return only


def _equivalent(moves: list[list[int]], accepting: list[bool]) -> list[int]:
    """Moore's minimization. Returns each state's group."""
    groups = list(map(int, accepting))
    while True:
        numbers: dict[tuple[int, ...], int] = {}
        keys = [(group, *(groups[target] for target in row)) for group, row in zip(groups, moves, strict=True)]
        finer = [numbers.setdefault(key, len(numbers)) for key in keys]
        if len(numbers) == len(set(groups)):
            return finer
        groups = finer


def _eliminated(edges: _Edges, states: set[int]) -> _Edges:
    """State elimination, each time of the state whose paths copy the least text."""
    while states:
        effort.spend(len(edges))
        entering: dict[int, dict[int, str]] = {state: {} for state in states}
        leaving: dict[int, dict[int, str]] = {state: {} for state in states}
        for (source, target), text in edges.items():
            if source != target:
                entering.get(target, {})[source] = leaving.get(source, {})[target] = text
        _, state = min((_copied(entering[one], edges.get((one, one), ""), leaving[one]), one) for one in states)
        loop = f"(?:{edges[state, state]})*" if (state, state) in edges else ""
        states.remove(state)
        edges = {pair: text for pair, text in edges.items() if state not in pair}
        for source, head in entering[state].items():
            for target, tail in leaving[state].items():
                path, other = head + loop + tail, edges.get((source, target))
                edges[source, target] = path if other is None else f"(?:{other}|{path})"
                if len(edges[source, target]) > _LONGEST_PATTERN or len(edges) > _MOST_STATES * 8:
                    raise ValueError(_TOO_INTRICATE)
    return edges


def _copied(entering: dict[int, str], loop: str, leaving: dict[int, str]) -> int:
    heads, tails = (sum(map(len, side.values())) for side in (entering, leaving))
    return heads * (len(leaving) - 1) + tails * (len(entering) - 1) + len(loop) * (len(entering) * len(leaving) - 1)
