"""What SIGTERM, SIGHUP and Ctrl-C do, also to a container's first process."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

# nohup starts a process with SIGHUP ignored, and so it stays.
_HANGUP = (signal.SIGHUP,) if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else ()
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_HANGUP)


def exit_at_signals(status: int | None = None) -> None:
    """At once, since an orderly exit would wait for a download.

    The kernel drops a signal that PID 1 has no handler for. So that process exits by itself, with `status` or else the
    one that a shell gives a death by the signal.
    """

    def leave(number: int, frame: object) -> None:
        os._exit(128 + number if status is None else status)

    for number in _STOP_SIGNALS:
        signal.signal(number, leave if os.getpid() == 1 else signal.SIG_DFL)


def at_hangup(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in _HANGUP:
        signal.signal(number, handler)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


_ENDS_WITH_ITS_TERMINAL = bool(_HANGUP) and _has_terminal()


def reload_at_hangup(reload: Callable[[], None]) -> None:
    """Also under nohup. What SIGHUP does now is kept for when the process's terminal has closed."""
    if not hasattr(signal, "SIGHUP"):
        return
    stop = signal.getsignal(signal.SIGHUP)

    def hang_up(number: int, frame: FrameType | None) -> None:
        if _ENDS_WITH_ITS_TERMINAL and not _has_terminal():
            signal.signal(number, stop)
            signal.raise_signal(number)
        else:
            reload()

    signal.signal(signal.SIGHUP, hang_up)


def interrupt_at_signals() -> None:
    """With a KeyboardInterrupt that holds the signal's name, where there is something to clean up."""

    def interrupt(number: int, frame: object) -> None:
        raise KeyboardInterrupt(signal.Signals(number).name)

    for number in _STOP_SIGNALS:
        signal.signal(number, interrupt)


@contextmanager
def exiting_despite_native_code() -> Iterator[None]:
    """No handler runs while the main thread waits in C++, so inside this another thread ends the process."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        with reader:
            while received := reader.recv(1):
                if received[0] in _STOP_SIGNALS:
                    os._exit(128 + received[0])

    threading.Thread(target=watch, name="signals", daemon=True).start()
    with writer:
        previous = signal.set_wakeup_fd(writer.fileno())
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
