"""Finds stop strings in text that arrives in pieces. Where the pieces are cut makes no difference."""

from collections.abc import Iterable


class StopMatcher:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(stops)
        self._held = ""
        self.stopped = False

    def feed(self, text: str, *, final: bool = False) -> str:
        """Return the text that is now known to come before every stop string."""
        held = self._held + text
        matches = [start for stop in self._stops if (start := held.find(stop)) >= 0]
        match = min(matches, default=len(held))
        # A stop string that began earlier and may yet be completed takes precedence.
        safe = match if final else min([match, *(self._unfinished_start(held, stop) for stop in self._stops)])
        self.stopped = bool(matches) and safe == match
        self._held = "" if self.stopped else held[safe:]
        return held[:safe]

    @staticmethod
    def _unfinished_start(text: str, stop: str) -> int:
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        return start if start >= 0 else len(text)
