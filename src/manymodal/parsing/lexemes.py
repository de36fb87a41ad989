"""Splits the fixed text of a syntax into markers, words and single characters."""

import re
from functools import lru_cache

from manymodal.core.call_syntax import FILLERS, KEY, NAME

SLOTS = NAME + KEY + "".join(FILLERS)
_SYMBOL = rf"[^\x00-\x7f\w{SLOTS}]"  # such as some tokenizers use for brackets
MARKER = re.compile(rf"<[^<>\n{SLOTS}]{{1,60}}>|\[\[/?\w+\]\]|\[/?(?:[A-Z][A-Z_ ]*|[a-z_]+)\]|{_SYMBOL}/?\w+{_SYMBOL}")
_LEXEME = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)


@lru_cache(512)
def lexemes(text: str) -> tuple[str, ...]:
    return tuple(_LEXEME.findall(text))


def visible_lexemes(text: str) -> list[str]:
    return [lexeme for lexeme in lexemes(text) if not lexeme.isspace()]


def common_prefix(*texts: str) -> str:
    """It never ends inside a marker or a word."""
    prefix = ""
    for first, *others in zip(*map(lexemes, texts), strict=False):
        if any(other != first for other in others):
            break
        prefix += first
    return prefix


def common_suffix(first: str, second: str) -> str:
    suffix = ""
    for one, other in zip(reversed(lexemes(first)), reversed(lexemes(second)), strict=False):
        if one != other:
            break
        suffix = one + suffix
    return suffix


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
