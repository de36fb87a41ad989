"""Reads a value written as JSON, as a Python literal, or with a marker for quotes, and gives it as JSON text."""

import re

from manymodal.parsing.calls.json_text import dump_value
from manymodal.parsing.calls.scanner import Scanner, Step

WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")

_DEEPEST = 100
_WORD_CHARACTER = r"[\w.+-]"
_KEY_CHARACTER = r"[^\s:,{}\[\]]"
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": ""} | {c: c for c in "\\'\"/"}


def _unescaped(body: str) -> str:
    text = _ESCAPE.sub(lambda m: chr(int(m[1][1:], 16)) if len(m[1]) > 1 else _ESCAPED.get(m[1], m[0]), body)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins the halves of a pair


def read_string(text: Scanner, marker: str) -> Step[str | None]:
    if marker not in ("", "'", '"') and (yield from text.take(marker)):
        body, closed = yield from text.text_until(marker)
        return body if closed else None
    for quote in ('"""', "'''", '"', "'"):
        if (yield from text.take(quote)):
            start = text.at
            while (found := (yield from text.until("\\", quote))) == "\\":
                yield from text.run("(?s:.)", 1)
            return _unescaped(text.text[start : text.at - len(quote)]) if found else None
    return None


def read_literal(text: Scanner, marker: str = "", depth: int = 0) -> Step[str | None]:
    """None if what follows is no value. Nothing is ever evaluated."""
    if depth > _DEEPEST or not (yield from text.skip_space()):
        return None
    start = text.at
    if (string := (yield from read_string(text, marker))) is not None:
        return dump_value(string)
    if text.at > start:
        return None
    for opener, closer in ("[]", "()", "{}"):
        if (yield from text.take(opener)):
            return (yield from _read_members(text, marker, closer, depth))
    word = yield from text.run(_WORD_CHARACTER)
    return word if NUMBER.fullmatch(word) else WORDS.get(word)


def _read_members(text: Scanner, marker: str, closer: str, depth: int) -> Step[str | None]:
    members: list[str] = []
    while not (yield from text.take_loosely(closer)):
        if members and not (yield from text.take_loosely(",")):
            return None
        if members and (yield from text.take_loosely(closer)):
            break
        key = (yield from _read_key(text, marker)) if closer == "}" else ""
        if key is None or (value := (yield from read_literal(text, marker, depth + 1))) is None:
            return None
        members.append(key + value)
    return ("{%s}" if closer == "}" else "[%s]") % ", ".join(members)


def _read_key(text: Scanner, marker: str) -> Step[str | None]:
    yield from text.skip_space()
    if (key := (yield from read_string(text, marker))) is None:
        key = (yield from text.run(_KEY_CHARACTER)) or None
    return f"{dump_value(key)}: " if key is not None and (yield from text.take_loosely(":")) else None
