"""Finds stop strings in text that arrives in pieces. Where the pieces are cut makes no difference."""

from collections.abc import Iterable


def unfinished_start(text: str, marker: str) -> int:
    """Where the text ends in a beginning of the marker, or else its length."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


class StopMatcher:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(stops)
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str, *, final: bool = False) -> str:
        """Return the text that is now known to come before every stop string."""
        held = self._held + text
        matches = [start for stop in self._stops if (start := held.find(stop)) >= 0]
        match = min(matches, default=len(held))
        # A stop string that began earlier and may yet be completed takes precedence.
        safe = match if final else min([match, *(unfinished_start(held, stop) for stop in self._stops)])
        if matches and safe == match:
            self.found = min((stop for stop in self._stops if held.startswith(stop, match)), key=len)
        self._held = "" if self.found else held[safe:]
        return held[:safe]
