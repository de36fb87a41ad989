"""Parses a pattern as JavaScript does: by code points, but as tolerantly as it does without the `u` flag.

Pydantic passes on Python's and Rust's `(?i)`, `(?P<name>`, `\\A` and `\\Z`, so those keep their meaning.
"""

import re

from manymodal.constraints.patterns import tree
from manymodal.constraints.patterns.tree import Chars, Either, Look, Node, Ranges, Repeat, chars, complement, concat

_DEEPEST = 60
_WORD = ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))
_LINE_ENDS = ((0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029))
_WIDE_SPACES = tuple((code, code) for code in (0xA0, 0x1680, 0x202F, 0x205F, 0x3000, 0xFEFF))
_SPACE = ((0x09, 0x0D), (0x20, 0x20), (0x2000, 0x200A), *_LINE_ENDS, *_WIDE_SPACES)
_CLASSES: dict[str, Ranges] = {"d": _WORD[:1], "w": _WORD, "s": _SPACE}
_CLASSES |= {name.upper(): complement(ranges) for name, ranges in _CLASSES.items()}
_CONTROLS = {"t": 0x09, "n": 0x0A, "v": 0x0B, "f": 0x0C, "r": 0x0D, "b": 0x08}
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]+)(,([0-9]*))?\})\??")
_ANCHOR = re.compile(r"[$^]|\\[AZzbB]")
_FLAGS = re.compile(r"\(\?([isu]+)\)")
_GROUP = re.compile(r"\((?:\?(?:(<?[=!])|P?<[\w$]+>|([isu]*)(?:-([is]+))?:)|(?!\?))")
_BACKREFERENCE = re.compile(r"\\[1-9][0-9]*|\\k<[\w$]+>|\(\?P=\w+\)")
_PROPERTY = re.compile(r"[pP](?:\{[\w=]+\}|[A-Z])", re.ASCII)
_SURROGATE_PAIR = re.compile(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_HEXADECIMAL = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|[ux]\{([0-9a-fA-F]+)\}")
_OCTAL = re.compile("[0-3][0-7]{0,2}|[4-7][0-7]?")
_CONTROL, _CONTROL_IN_A_CLASS = re.compile("c([A-Za-z])"), re.compile("c([A-Za-z0-9_])")


def _word_boundary(*, negated: bool) -> Node:
    word = chars(_WORD)
    sides = [(Look(word, True, outside), Look(word, False, outside == negated)) for outside in (False, True)]
    return Either(tuple(concat(*side) for side in sides))


_ANCHORS: dict[str, Node] = {
    **dict.fromkeys(("^", r"\A"), tree.START),
    **dict.fromkeys(("$", r"\Z", r"\z"), tree.END),
    r"\b": _word_boundary(negated=False),
    r"\B": _word_boundary(negated=True),
}


def parse(pattern: str, *, loosely: bool = False) -> Node:
    """`loosely` lets a backreference stand for any text."""
    parser = _Parser(pattern, loosely)
    node = parser.alternatives(set(), 0)
    if parser.at < len(pattern):
        raise ValueError("it closes a group that was not opened")
    return node


class _Parser:
    def __init__(self, pattern: str, loosely: bool) -> None:
        self._pattern, self._loosely = pattern, loosely
        self.at = 0

    def _take(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        if found := syntax.match(self._pattern, self.at):
            self.at = found.end()
        return found

    def _skip(self, text: str) -> bool:
        found = self._pattern.startswith(text, self.at)
        self.at += len(text) * found
        return found

    def _next(self) -> str:
        if self.at == len(self._pattern):
            raise ValueError("it ends inside a class or an escape")
        self.at += 1
        return self._pattern[self.at - 1]

    def alternatives(self, flags: set[str], depth: int) -> Node:
        if depth > _DEEPEST:
            raise ValueError("its groups are too deeply nested")
        options: list[list[Node]] = [[]]
        while self.at < len(self._pattern) and self._pattern[self.at] != ")":
            if self._skip("|"):
                options.append([])
            elif found := self._take(_FLAGS):
                flags = flags | set(found[1])
            elif found := self._take(_ANCHOR):
                options[-1].append(_ANCHORS[found[0]])
            else:
                options[-1].append(self._repeated(self._atom(flags, depth)))
        return Either(tuple(concat(*parts) for parts in options)) if len(options) > 1 else concat(*options[0])

    def _repeated(self, body: Node) -> Node:
        """A lazy quantifier finds a match wherever a greedy one does."""
        if not (found := self._take(_QUANTIFIER)):
            return body
        sign, low, comma, high = found.groups()
        least, most = _SIGNS[sign] if sign else (int(low), int(high) if high else None if comma else int(low))
        if most is not None and most < least:
            raise ValueError(f"the numbers in {found[0]} are out of order")
        return Repeat(body, least, most)

    def _atom(self, flags: set[str], depth: int) -> Node:
        if self._take(_QUANTIFIER):
            raise ValueError("a quantifier has nothing to repeat")
        if self._take(_BACKREFERENCE):
            if not self._loosely:
                raise ValueError("it has a backreference")
            return tree.ANY_TEXT
        if found := self._take(_GROUP):
            look, added, removed = found.groups("")
            body = self.alternatives((flags | set(added)) - set(removed), depth + 1)
            if not self._skip(")"):
                raise ValueError("it has an unclosed group")
            return Look(body, behind="<" in look, negated="!" in look) if look else body
        if self._skip("("):
            raise ValueError("it has a kind of group that JavaScript lacks")
        if self._skip("."):
            return tree.ANY if "s" in flags else chars(complement(_LINE_ENDS))
        if self._skip("["):
            negated = self._skip("^")
            return _class_of(self._members(), negated, "i" in flags)
        return _class_of([self._member(_CONTROL)], False, "i" in flags)

    def _members(self) -> list[int | Ranges | str]:
        members: list[int | Ranges | str] = []
        while not self._skip("]"):
            low = self._member(_CONTROL_IN_A_CLASS)
            if self._pattern.startswith("-]", self.at) or not self._skip("-"):
                members.append(low)
            elif isinstance(high := self._member(_CONTROL_IN_A_CLASS), int) and isinstance(low, int):
                if high < low:
                    raise ValueError("a range in a class is out of order")
                members.append(((low, high),))
            else:
                members += [low, ord("-"), high]
        return members

    def _member(self, control: re.Pattern[str]) -> int | Ranges | str:
        """A code point, a class such as \\d, or a Unicode property."""
        if (character := self._next()) != "\\":
            return ord(character)
        if found := self._take(_PROPERTY):
            return "\\" + found[0]
        if found := self._take(_SURROGATE_PAIR):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self._take(_HEXADECIMAL):
            if (code := int("".join(found.groups("")), 16)) > tree.LAST_CODE_POINT:
                raise ValueError("an escape is beyond Unicode")
            return code
        if found := self._take(_OCTAL):
            return int(found[0], 8)
        if found := self._take(control):
            return ord(found[1]) % 32
        if self._pattern.startswith("c", self.at):
            return ord("\\")
        character = self._next()
        return _CLASSES.get(character) or _CONTROLS.get(character, ord(character))


def _class_of(members: list[int | Ranges | str], negated: bool, ignore_case: bool) -> Chars:
    properties = "".join(member for member in members if isinstance(member, str))
    ranges = [(member, member) for member in members if isinstance(member, int)]
    others = complement(ranges + [one for member in members if isinstance(member, tuple) for one in member])
    if not (properties or (ignore_case and complement(others))):
        return chars(others if negated else complement(others))
    source = f"[{'^' * negated}{tree.listed(complement(others))}{properties}]"
    return Chars(f"(?i:{source})" if ignore_case else source, None)
