"""Threads that run a model. Python aborts if it ends while one is in native code, so an exit waits for their step."""

import atexit
import threading
import time
from collections.abc import Callable

_EXIT_WAIT_SECONDS = 120


class ModelThread(threading.Thread):
    def __init__(self, work: Callable[[], None], name: str, stop: Callable[[], None] | None = None) -> None:
        """`stop` makes `work` return soon, if it would not by itself."""
        super().__init__(target=work, name=name, daemon=True)
        self.stop = stop

    def run(self) -> None:
        try:
            super().run()
        finally:
            self.stop = None  # it may hold the engine, which holds this thread


@atexit.register
def _finish_steps() -> None:
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    # Listed anew each time, because an engine's last step may start an encoder.
    while threads := [thread for thread in threading.enumerate() if isinstance(thread, ModelThread)]:
        if time.monotonic() > deadline:
            return
        for thread in threads:
            if stop := thread.stop:
                stop()
        threads[0].join(timeout=1)
