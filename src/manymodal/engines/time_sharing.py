"""Busy models take turns at a device, which is faster than fighting over it. Each gets an equal share of time."""

import threading
import time
from functools import cache

# A step that takes longer may be stuck, so the others go ahead beside it.
_LONGEST_WAIT = 1.0


class TimeShare:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._used: dict[object, float] = {}  # seconds, for those who have work
        self._waiting: list[object] = []
        self._holder: object = None
        self._since = 0.0

    def take(self, who: object) -> None:
        """Call before each step. The turn lasts until the next call, or until `leave`."""
        with self._changed:
            self._used.setdefault(who, min(self._used.values(), default=0.0))
            self._waiting.append(who)
            if self._holder is who:
                self._end_turn()
            self._changed.wait_for(
                lambda: self._holder is None and min(self._waiting, key=self._used.__getitem__) is who, _LONGEST_WAIT
            )
            self._waiting.remove(who)
            self._end_turn()
            self._holder = who

    def leave(self, who: object) -> None:
        with self._changed:
            if self._holder is who:
                self._end_turn()
            self._used.pop(who, None)

    def _end_turn(self) -> None:
        now = time.monotonic()
        if self._holder is not None:
            self._used[self._holder] += now - self._since
            self._changed.notify_all()
        self._holder, self._since = None, now


@cache
def time_share_of(device: str) -> TimeShare:
    return TimeShare()
