"""Separates a reply's opening reasoning from its answer. Where the pieces are cut makes no difference."""

from manymodal.core.reply_structure import ReplyStructure
from manymodal.parsing.stop import unfinished_start

OPENER, CLOSER = "<think>", "</think>"
GAP = "\n\n"  # what models write between the two
# A budget can end reasoning halfway through a character.
_TRAILING = " \t\r\n\ufffd"


class ReasoningSplitter:
    def __init__(self, structure: ReplyStructure) -> None:
        self.state = {"none": "answer", "may_open": "undecided", "open": "inside"}[structure.reasoning]
        self.pieces = 0  # how many have come between the markers
        self._held = ""
        self._begun = False
        self._exact = structure.formatted
        self._gap_left = len(GAP)

    def feed(self, text: str, *, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        if self.state == "answer":
            return "", text
        was_inside, text, self._held, reasoning = self.state == "inside", self._held + text, "", ""
        if self.state == "undecided":
            text = self._look_for_opener(text, final)
        if self.state == "inside":
            reasoning, text = self._look_for_closer(text, final)
            self.pieces += was_inside and self.state == "inside"
        if self.state == "gap":
            text = self._skip_gap(text)
        return reasoning, text

    def _look_for_opener(self, text: str, final: bool) -> str:
        start = text.lstrip()
        if start.startswith(OPENER):
            self.state = "inside"
            return start.removeprefix(OPENER)
        if OPENER.startswith(start) and not final:
            self._held = text
            return ""
        self.state = "answer"
        return text

    def _look_for_closer(self, text: str, final: bool) -> tuple[str, str]:
        text, closed, rest = (text if self._begun else text.lstrip()).partition(CLOSER)
        reasoning = text[: len(text) if closed or final else unfinished_start(text, CLOSER)].rstrip(_TRAILING)
        self._begun |= bool(reasoning)
        if closed:
            self.state = "gap"
        else:
            self._held = text[len(reasoning) :]
        return reasoning, rest

    def _skip_gap(self, text: str) -> str:
        if self._exact:  # any more whitespace belongs to the format
            skipped = min(self._gap_left, len(text) - len(text.lstrip("\n")))
            self._gap_left -= skipped
            text = text[skipped:]
        else:
            text = text.lstrip()
        if text:
            self.state = "answer"
        return text
