"""What a reader has made of a reply so far."""

from typing import Literal

Piece = tuple[Literal["text", "reasoning", "call", "arguments", "whole arguments"], str]


class Transcript:
    """Whitespace that only sets calls apart is left out."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.calls = 0
        self.call_is_whole = True
        self._space = ""
        self._has_text = False
        self._after_call = False

    def add_text(self, text: str) -> None:
        if self._after_call and not self._has_text:
            text = text.lstrip()
        if not (shown := text.rstrip()):
            self._space += text
            return
        self.pieces.append(("text", self._space + shown))
        self._space, self._has_text, self._after_call = text[len(shown) :], True, False

    def add_reasoning(self, text: str) -> None:
        self.pieces.append(("reasoning", text))

    def start_paragraph(self) -> None:
        """Keeps the texts of two messages apart."""
        if self._has_text:
            self._space = "\n\n"

    def start_call(self, name: str) -> None:
        self.pieces.append(("call", name))
        self.calls += 1
        self._space, self._after_call = "", True

    def add_arguments(self, text: str) -> None:
        self.pieces.append(("arguments", text))

    def add_call(self, name: str, arguments: str) -> None:
        self.start_call(name)
        self.pieces.append(("whole arguments", arguments))

    def close(self) -> None:
        if self._space and not self._after_call:
            self.pieces.append(("text", self._space))
        self._space = ""
