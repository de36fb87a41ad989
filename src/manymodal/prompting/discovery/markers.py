"""What a checkpoint says about its markers outside of a rendered conversation."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from manymodal.parsing.lexemes import MARKER, lexemes

_OPENING_WORDS = re.compile("start|begin", re.IGNORECASE)
_CLOSING = re.compile(r"^\W*/|(?<![a-z])end(?![a-z])|^<[^|]+\|>$", re.IGNORECASE)
_UNCLOSING = (
    (r"^(\W*?)/", r"\1"),
    (r"^<(\w+)\|>$", r"<|\1>"),
    ("end_of", "begin_of"),
    ("END", "START"),
    ("end", "start"),
)
_LITERAL_PATTERN = re.compile(r"(?:\\s\*)?((?:\\\W|[^\\()\[\]{}|?*+.^$])+)(?:\\s\*)?")


@dataclass(frozen=True)
class Markers:
    added: Collection[str]  # the tokenizer's added tokens
    ends: Collection[str]  # those that end a reply
    response_template: Mapping[str, Any] | None = None

    def leading(self, text: str) -> str:
        """The marker that the text starts with, if it does."""
        first = lexemes(text)[0] if text else ""
        found = [token for token in self.added if text.startswith(token) and len(token.strip()) > 2]
        return max([*found, first if MARKER.fullmatch(first) else ""], key=len)

    def before_end(self, text: str) -> str:
        return text[: min((place for end in self.ends if (place := text.find(end)) >= 0), default=len(text))]

    def declared(self, *field_names: str) -> tuple[str, str] | None:
        """The opener and closer that the checkpoint's `response_template` gives a field, if they are plain text."""
        fields = self.response_template.get("fields") if isinstance(self.response_template, Mapping) else None
        for field in (fields.get(name) for name in field_names) if isinstance(fields, Mapping) else ():
            if isinstance(field, Mapping) and (opener := _literal(field, "open")):
                return opener, _literal(field, "close")
        return None

    def named(self, words: str, *texts: str) -> list[tuple[str, str]]:
        """Openers whose names match, from the added tokens and the texts, each with its closer or else ""."""
        candidates = dict.fromkeys([*(found for text in texts for found in MARKER.findall(text)), *self.added])
        named = [marker for marker in candidates if re.search(words, marker, re.IGNORECASE)]
        return [(marker, _closer_among(marker, named)) for marker in named if not _CLOSING.search(marker)]


def opener_of(closer: str) -> str:
    """As it would usually be spelled. Empty if this does not look like a closer."""
    for pattern, replacement in _UNCLOSING:
        if (opener := re.sub(pattern, replacement, closer, count=1)) != closer:
            return opener
    return ""


def closer_of(opener: str) -> str:
    return re.sub(r"^\W+", r"\g<0>/", opener)


def _literal(field: Mapping[str, Any], key: str) -> str:
    given = field.get(key)
    if isinstance(text := given[0] if given and isinstance(given, list) else given, str):
        return text.strip()
    match = _LITERAL_PATTERN.fullmatch(str(field.get(f"{key}_pattern") or ""))
    return re.sub(r"\\(\W)", r"\1", match[1]).strip() if match else ""


def _closer_among(opener: str, markers: Iterable[str]) -> str:
    ended = _OPENING_WORDS.sub("end", opener).lower()
    mirrored = re.sub(r"^<\|(\w+)>$", r"<\1|>", opener)
    for marker in markers:
        if marker != opener and (marker.replace("/", "", 1) == opener or marker.lower() == ended or marker == mirrored):
            return marker
    return ""
