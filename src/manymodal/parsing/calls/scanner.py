"""Reads text that arrives in pieces. Each step is a generator that pauses until enough has come, so a parser made of
them reads like one over the whole text, and cannot tell where the pieces were cut."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from manymodal.core.call_syntax import FILLERS, NAME
from manymodal.parsing.lexemes import visible_lexemes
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
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text = text
        self.at = 0
        self.ended = ended
        self.cut_short = False  # it ended before the model had finished
        self.reread = 0  # characters that were read as a call in vain
        self.ran_out = False  # the last loose match failed only because the text ended

    def finish(self, step: Step[T]) -> T:
        """The result of a step over text that has all come."""
        try:
            next(step)
        except StopIteration as done:
            return done.value
        raise AssertionError("a step waited for text that had ended")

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

    def take_loosely(self, pattern: str, name: str = "", *, may_end_after: int | None = None) -> Step[bool]:
        """Pass a syntax's fixed text if it comes next, with any whitespace before each of its lexemes.

        A reply that the model has ended itself may lack all but `may_end_after` of them.
        """
        start = self.at
        for index, lexeme in enumerate(visible_lexemes(pattern)):
            literal = name if lexeme == NAME else lexeme
            if not (yield from self.skip_space()):
                if may_end_after is not None and index >= may_end_after and not self.cut_short:
                    break
            elif (yield from self.run(FILLERS[lexeme][0]) if lexeme in FILLERS else self.take(literal)):
                continue
            self.ran_out = (
                self.ended and len(self.text) - self.at <= len(literal) and literal.startswith(self.text[self.at :])
            )
            self.at = start
            return False
        self.ran_out = False
        return True

    def run(self, characters: str, most: int | None = None) -> Step[str]:
        """Pass as many as follow of a class of characters."""
        start, pattern = self.at, re.compile(f"{characters}{{0,{most or ''}}}")
        while (match := pattern.match(self.text, start)) and match.end() == len(self.text) and not self.ended:
            yield
        assert match
        self.at = match.end()
        return match[0]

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
