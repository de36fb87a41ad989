"""Reads text that arrives in pieces. Each step is a generator that pauses until enough has come, so a parser made of
them reads like one over the whole text, and cannot tell where the pieces were cut."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from manymodal.parsing.stop import unfinished_start

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], None]

_NOT_SPACE = re.compile(r"\S")
_IN_STRING = re.compile(r'["\\]')
# Brackets, quotes, and what JSON never has outside a string.
_OUTSIDE_STRING = re.compile(r"[^\s,:0-9.+\-Eaeflnrstu]")


def _discard(text: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.cut_short = False  # it ended before the model had finished

    def _advance(self, end: int, sink: Sink) -> None:
        if end > self.at:
            sink(self.text[self.at : end])
            self.at = end

    def take(self, literal: str) -> Step[bool]:
        """Pass the literal if it comes next."""
        while not self.text.startswith(literal, self.at):
            if self.ended or not literal.startswith(self.text[self.at : self.at + len(literal)]):
                return False
            yield
        self.at += len(literal)
        return True

    def skip_space(self) -> Step[bool]:
        """Say whether anything follows."""
        while not (match := _NOT_SPACE.search(self.text, self.at)):
            self.at = len(self.text)
            if self.ended:
                return False
            yield
        self.at = match.start()
        return True

    def until(self, *markers: str, sink: Sink = _discard) -> Step[str | None]:
        """Pass on the text before the first marker as it comes, then pass the marker. None at the end."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while not (match := pattern.search(self.text, self.at)):
            held = () if self.ended else (unfinished_start(self.text, marker) for marker in markers)
            self._advance(min(held, default=len(self.text)), sink)
            if self.ended:
                return None
            yield
        self._advance(match.start(), sink)
        self.at = match.end()
        return match[0]

    def text_until(self, *markers: str) -> Step[tuple[str, str | None]]:
        start = self.at
        marker = yield from self.until(*markers)
        return self.text[start : self.at - len(marker or "")], marker

    def json_object(self, sink: Sink = _discard) -> Step[str | None]:
        """Pass an object's balanced brackets and return its text, or None once it cannot be one."""
        start, depth, in_string = self.at, 0, False
        if not (yield from self.take("{")):
            return None
        self.at = start
        while True:
            match = (_IN_STRING if in_string else _OUTSIDE_STRING).search(self.text, self.at)
            if match is None or (in_string and match[0] == "\\" and match.end() == len(self.text)):
                self._advance(match.start() if match and not self.ended else len(self.text), sink)
                if self.ended:
                    return None
                yield
                continue
            if not in_string and match[0] not in '"{}[]':
                self._advance(match.start(), sink)
                return None
            self._advance(match.end() + (match[0] == "\\"), sink)
            in_string ^= match[0] == '"'
            depth += (match[0] in "{[") - (match[0] in "}]")
            if depth == 0:
                return self.text[start : self.at]
