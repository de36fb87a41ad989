"""Reads arguments that are written one by one, as tags or as Python, into a JSON object."""

import json
import re
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

from manymodal.core.call_syntax import KEY, PairSyntax
from manymodal.parsing.calls.argument_types import Expected, declared_keys, type_of_text
from manymodal.parsing.calls.json_text import dump_value
from manymodal.parsing.calls.literals import read_literal
from manymodal.parsing.calls.scanner import Scanner, Sink, Step
from manymodal.parsing.lexemes import MARKER, leading_space, trailing_space, visible_lexemes

_KEY = re.compile(r"[^\x00-\x1f<>]{1,256}")


def _key_end(pairs: PairSyntax) -> str:
    return next(iter(visible_lexemes(pairs.value_opener)), pairs.value_opener)


def is_readable_key(key: str, pairs: PairSyntax) -> bool:
    return bool(_KEY.fullmatch(key)) and key == key.strip("\"' ") and _key_end(pairs) not in key


def value_ends(pairs: PairSyntax, tail: str) -> list[str]:
    """What ends raw text in a syntax that has no closer for it."""
    return [end for end in (pairs.joiner + pairs.key_opener, tail) if end]


def _converted(string: str, types: Set[str]) -> str | None:
    """The value that a string spells, if it has one of these types."""
    text = Scanner(string, ended=True)
    value = text.finish(read_literal(text))
    if not value or string[text.at :].strip():
        return None
    kind = type_of_text(value)
    return value if kind in types else _converted(json.loads(value), types) if kind == "string" else None


@dataclass(frozen=True)
class PairsReader:
    text: Scanner
    pairs: PairSyntax
    tail: str
    schema: Any
    forgiving: bool  # of a marker that the model has left out. Under a grammar, it cannot have

    def read(self, sink: Sink) -> Step[bool]:
        """Pass the arguments and the call's tail, and say whether they were whole. `sink` gets one at a time."""
        text, lead = self.text, "{"
        while not (yield from self._take_tail()):
            if lead != "{":
                yield from text.take_loosely(self.pairs.joiner)
                if (yield from self._take_tail()):
                    break
            start = text.at
            if (key := (yield from self._read_key())) is None:
                text.at = start
                if self.tail.strip():
                    return False
                break
            read = self._read_quoted if self.pairs.quote else self._read_raw
            if (value := (yield from read(key, Expected.of(self.schema, key)))) is None:
                return False
            sink(f"{lead}{dump_value(key)}: {value}")
            lead = ", "
        sink("{}" if lead == "{" else "}")
        return True

    def _take_tail(self) -> Step[bool]:
        """Small models often end their reply before the last of its markers, or leave out the first."""
        if not self.tail.strip():
            return False
        if (yield from self.text.take_loosely(self.tail, may_end_after=1)):
            return True
        markers = MARKER.findall(self.tail)
        return self.forgiving and len(markers) > 1 and (yield from self.text.take_loosely(markers[-1]))

    def _read_key(self) -> Step[str | None]:
        text, quote = self.text, self.pairs.quote
        if not (yield from text.take_loosely(self.pairs.key_opener)):
            return None
        yield from text.skip_space()
        key, marker = yield from text.text_until(end := _key_end(self.pairs), "\n")
        if marker != end or not _KEY.fullmatch(key := key.strip()):
            return None
        text.at -= len(end)
        return key.removeprefix(quote).removesuffix(quote).strip("\"'") if quote else key

    def _read_quoted(self, key: str, expected: Expected) -> Step[str | None]:
        text, pairs, types = self.text, self.pairs, expected.types
        if not (yield from text.take_loosely(pairs.value_opener.replace(KEY, key))):
            return None
        start = text.at
        if (value := (yield from read_literal(text, pairs.quote))) is None:
            return None
        written, kind = text.text[start : text.at].strip(), type_of_text(value)
        if not (yield from text.take_loosely(pairs.value_closer.replace(KEY, key))):
            return None
        if kind == "string" and kind not in types:
            return _converted(json.loads(value), types) or value
        return (
            dump_value(written) if kind in ("number", "boolean") and kind not in types and "string" in types else value
        )

    def _read_raw(self, key: str, expected: Expected) -> Step[str | None]:
        text, pairs, types = self.text, self.pairs, expected.types
        opener, closer = pairs.string_opener.replace(KEY, key), pairs.value_closer.replace(KEY, key)
        if opener and (yield from text.take_loosely(opener)):
            types = frozenset({"string"}) if "string" in types else types
        elif not (yield from text.take_loosely(opener := pairs.value_opener.replace(KEY, key))):
            return None
        start, others = text.at, types - {"string"}
        if others:  # parsed first, since a string within it may hold the closer
            value = yield from read_literal(text)
            if value and type_of_text(value) in others and text.text[start : text.at].strip() not in expected.strings:
                rest = yield from self._until_the_end(closer)
                if rest is not None and not rest.strip():
                    return value
            text.at = start
        if (raw := (yield from self._until_the_end(closer))) is None:
            return None
        raw = raw.removeprefix(trailing_space(opener))
        return ("string" not in types and _converted(raw, types)) or dump_value(raw)

    def _until_the_end(self, closer: str) -> Step[str | None]:
        """The rest of a raw value, without its closer or the whitespace that belongs to that."""
        text, start = self.text, self.text.at
        # What follows a value ends it too, if it has no closer or the model has forgotten that.
        following = {x.strip() or x: x for x in value_ends(self.pairs, self.tail)} if not closer else self._slips()
        ends = following | ({closer.strip() or closer: closer} if closer else {})
        while marker := (yield from text.until(*ends)):
            raw = text.text[start : text.at - len(marker)]
            if marker in following:
                text.at -= len(marker)
            elif not (yield from self._is_at_a_boundary()):
                continue
            return raw.removesuffix(leading_space(ends[marker])) if marker.strip() else raw
        return None

    def _slips(self) -> dict[str, str]:
        pairs = self.pairs
        if not self.forgiving or not pairs.key_opener.startswith("\n<"):
            return {}
        keys = [pairs.key_opener + key + _key_end(pairs) for key in declared_keys(self.schema)]
        return dict.fromkeys((*keys, *([self.tail] * self.tail.startswith("\n<"))), "")

    def _is_at_a_boundary(self) -> Step[bool]:
        """A closer that neither a key nor the tail follows is only mentioned by the value."""
        text, start = self.text, self.text.at
        follows = (
            (yield from text.take_loosely(self.pairs.joiner + self.pairs.key_opener))
            or (yield from self._take_tail())
            or (yield from text.take_loosely(self.tail, may_end_after=0))
        )
        ended = not follows and text.ran_out
        text.at = start
        return follows or ended
