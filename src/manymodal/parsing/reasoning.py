"""Separates a reply's opening reasoning from its answer. Where the pieces are cut makes no difference."""

from manymodal.core.reply_structure import ReplyStructure
from manymodal.parsing.stop import unfinished_start

# A budget can end reasoning halfway through a character.
_TRAILING = " \t\r\n\ufffd"


class ReasoningSplitter:
    def __init__(self, structure: ReplyStructure) -> None:
        self.state = {"none": "answer", "open": "inside"}.get(structure.reasoning, "undecided")
        self.has_reasoned = self.state == "inside"
        self.pieces = 0  # how many have come between the markers
        self._opener, self._closer = structure.markers.opener.strip(), structure.markers.closer
        self._gap = structure.markers.gap
        self._held = ""
        self._space: list[str] = []  # after the reasoning so far, which counts only if more follows
        self._begun = False
        self._exact = structure.formatted

    @property
    def unfinished(self) -> str:
        """The rest of the opener, the closer or the gap, whichever comes next."""
        if self.state == "undecided":
            return self._opener.removeprefix(self._held.lstrip())
        if self.state == "inside":
            return self._closer.removeprefix(self._held)
        return self._gap.removeprefix(self._held) if self.state == "gap" else ""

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
            text = self._skip_exact_gap(text) if self._exact else self._skip_gap(text, final)
        return reasoning, text

    def _look_for_opener(self, text: str, final: bool) -> str:
        start = text.lstrip()
        if start.startswith(self._opener):
            self.state, self.has_reasoned = "inside", True
            return start.removeprefix(self._opener)
        if self._opener.startswith(start) and not final:
            self._held = text
            return ""
        self.state = "answer"
        return text

    def _look_for_closer(self, text: str, final: bool) -> tuple[str, str]:
        text, closed, rest = (text if self._begun else text.lstrip()).partition(self._closer)
        certain = len(text) if closed or final else unfinished_start(text, self._closer)
        reasoning = text[:certain].rstrip(_TRAILING)
        if closed:
            self.state = "gap"
        else:
            self._held = text[certain:]
        if reasoning:
            self._begun, self._space, reasoning = (
                True,
                [text[len(reasoning) : certain]],
                "".join(self._space) + reasoning,
            )
        elif self._begun:
            self._space.append(text[:certain])
        return reasoning, rest

    def _skip_exact_gap(self, text: str) -> str:
        """Any more whitespace belongs to the format."""
        if self._gap.startswith(text):
            self._held = text
            return ""
        self.state = "answer"
        return text[max(length for length in range(len(self._gap) + 1) if text.startswith(self._gap[:length])) :]

    def _skip_gap(self, text: str, final: bool) -> str:
        gap, start = self._gap.strip(), text.lstrip()
        rest = start.removeprefix(gap).lstrip()
        if gap.startswith(start) or not rest:
            self._held = "" if final else text
            return ""
        self.state = "answer"
        return rest
