"""Reads arguments that are written one by one, as tags or as Python, into a JSON object."""

import json
import re
from collections.abc import Set
from typing import Any

from manymodal.core.call_syntax import KEY, PairSyntax
from manymodal.parsing.calls.argument_types import argument_types, type_of_text
from manymodal.parsing.calls.json_text import dump_value
from manymodal.parsing.calls.literals import read_literal
from manymodal.parsing.calls.scanner import Scanner, Sink, Step
from manymodal.parsing.lexemes import leading_space, trailing_space, visible_lexemes

_KEY = re.compile(r"[^\x00-\x1f<>]{1,256}")


def read_pairs(text: Scanner, sink: Sink, pairs: PairSyntax, tail: str, schema: Any) -> Step[bool]:
    """Pass the arguments and the call's tail, and say whether they were whole. `sink` gets an argument at a time."""
    lead = "{"
    while not (yield from _take_tail(text, tail)):
        if lead != "{":
            yield from text.take_loosely(pairs.joiner)
            if (yield from _take_tail(text, tail)):
                break
        start = text.at
        if (key := (yield from _read_key(text, pairs))) is None:
            text.at = start
            if tail.strip():
                return False
            break
        read = _read_quoted if pairs.quote else _read_raw
        if (value := (yield from read(text, pairs, key, argument_types(schema, key), tail))) is None:
            return False
        sink(f"{lead}{dump_value(key)}: {value}")
        lead = ", "
    sink("{}" if lead == "{" else "}")
    return True


def _take_tail(text: Scanner, tail: str) -> Step[bool]:
    """Small models often end their reply before the last of a call's markers."""
    return bool(tail.strip()) and (yield from text.take_loosely(tail, may_end_after=1))


def _key_end(pairs: PairSyntax) -> str:
    return next(iter(visible_lexemes(pairs.value_opener)), pairs.value_opener)


def is_readable_key(key: str, pairs: PairSyntax) -> bool:
    return bool(_KEY.fullmatch(key)) and key == key.strip("\"' ") and _key_end(pairs) not in key


def _read_key(text: Scanner, pairs: PairSyntax) -> Step[str | None]:
    if not (yield from text.take_loosely(pairs.key_opener)):
        return None
    key, marker = yield from text.text_until(_key_end(pairs))
    if marker is None or not _KEY.fullmatch(key := key.strip()):
        return None
    text.at -= len(marker)
    return key.removeprefix(pairs.quote).removesuffix(pairs.quote).strip("\"'") if pairs.quote else key


def _read_quoted(text: Scanner, pairs: PairSyntax, key: str, types: Set[str], tail: str) -> Step[str | None]:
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
    return dump_value(written) if kind in ("number", "boolean") and kind not in types and "string" in types else value


def _converted(string: str, types: Set[str]) -> str | None:
    """The value that a string spells, if it has one of these types."""
    text = Scanner(string, ended=True)
    value = text.finish(read_literal(text))
    return value if value and type_of_text(value) in types and not string[text.at :].strip() else None


def _read_raw(text: Scanner, pairs: PairSyntax, key: str, types: Set[str], tail: str) -> Step[str | None]:
    opener, closer = pairs.string_opener.replace(KEY, key), pairs.value_closer.replace(KEY, key)
    if opener and (yield from text.take_loosely(opener)):
        types = {"string"} if "string" in types else types
    elif not (yield from text.take_loosely(opener := pairs.value_opener.replace(KEY, key))):
        return None
    start = text.at
    if types - {"string"}:  # parsed first, since a string within it may hold the closer
        value = yield from read_literal(text)
        wanted = value and type_of_text(value) in types - {"string"}
        if wanted and (yield from text.take_loosely(closer) if closer.strip() else text.take(closer)):
            return value
        text.at = start
    marker = closer.strip() or closer
    while (yield from text.until(marker)):
        end = text.at
        if (yield from _ends_a_value(text, pairs, tail)):
            raw = text.text[start : end - len(marker)]
            return dump_value(raw.removeprefix(trailing_space(opener)).removesuffix(leading_space(closer)))
    return None


def _ends_a_value(text: Scanner, pairs: PairSyntax, tail: str) -> Step[bool]:
    """A closer that neither a key nor the tail follows is only mentioned by the value."""
    start = text.at
    follows = (yield from text.take_loosely(pairs.joiner + pairs.key_opener)) or (
        yield from text.take_loosely(tail, may_end_after=0)
    )
    ended = not follows and text.ran_out
    text.at = start
    return follows or ended
