"""Finds stop strings in text that arrives in pieces. Where the pieces are cut makes no difference."""

from collections.abc import Iterable


def unfinished_start(text: str, marker: str) -> int:
    """Where the text ends in a beginning of the marker, or else its length."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


class StopMatcher:
    def __init__(self, stops: Iterable[str], *, inclusive: bool = False) -> None:
        self._stops = tuple(stops)
        self._inclusive = inclusive
        self._held = ""
        self._too_early = 0  # a match that ends within so many of the held characters does not count
        self.found: str | None = None

    def feed(self, text: str, *, final: bool = False, too_early: bool = False) -> str:
        """Return the text that is now known to come before every stop string, and if `inclusive` the one found."""
        if not self._stops:
            return text
        held = self._held + text
        void = len(held) if too_early else self._too_early
        matches = [(at, stop) for stop in self._stops if (at := held.find(stop, max(void - len(stop) + 1, 0))) >= 0]
        match, shortest = min(matches, default=(len(held), ""))
        # A stop string that began earlier and may yet be completed takes precedence.
        safe = match if final else min([match, *(unfinished_start(held, stop) for stop in self._stops)])
        if matches and safe == match:
            self.found, self._held = shortest, ""
            return held[: match + len(shortest) * self._inclusive]
        self._held, self._too_early = held[safe:], max(void - safe, 0)
        return held[:safe]
