"""Where log lines go, and what they look like."""

import contextlib
import json
import logging
import queue
import time
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener

from manymodal.config.setting_values import LogFormat

_CHARACTERS_HELD = 4 << 20
_FLUSH_SECONDS = 1


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": datetime.fromtimestamp(record.created, UTC).isoformat(), "level": record.levelname}
        line |= getattr(record, "fields", None) or {"message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Backlog(queue.Queue[logging.LogRecord]):
    """Measured in characters, since a line may hold a request's body."""

    _characters = 0

    def _qsize(self) -> int:
        return self._characters

    def _put(self, item: logging.LogRecord) -> None:
        self._characters += len(item.msg) + 1
        super()._put(item)

    def _get(self) -> logging.LogRecord:
        item = super()._get()
        self._characters -= len(item.msg) + 1
        return item


class _DroppingHandler(QueueHandler):
    queue: _Backlog

    def enqueue(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            super().enqueue(record)


def _handler(log_format: LogFormat) -> logging.Handler:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else text)
    return handler


def log_beside_others(log_format: LogFormat) -> None:
    """In a process whose root logger is somebody else's."""
    ours = logging.getLogger("manymodal")
    ours.handlers, ours.propagate = [_handler(log_format)], False
    ours.setLevel(logging.INFO)


def start_logging(log_format: LogFormat) -> None:
    logging.basicConfig(handlers=[_handler(log_format)])
    logging.captureWarnings(True)
    logging.getLogger("manymodal").setLevel(logging.INFO)  # at this level httpx would log media URLs


def adopt_library_logs(log_format: LogFormat) -> None:
    import transformers

    for name in ("transformers", "huggingface_hub"):
        logging.getLogger(name).handlers = []
        logging.getLogger(name).propagate = True
    if log_format == "json":
        transformers.logging.disable_progress_bar()  # the hub's too


def log_in_the_background() -> None:
    """From here on, a reader of the log that stops costs lines rather than stalling the server."""
    root, lines = logging.getLogger(), _Backlog(_CHARACTERS_HELD)
    handler = _DroppingHandler(lines)
    handler.setFormatter(root.handlers[0].formatter)
    root.handlers = [handler]
    QueueListener(lines, logging.StreamHandler()).start()


def flush_log() -> None:
    """Before an exit. It does not wait long for a reader that has stopped."""
    deadline = time.monotonic() + _FLUSH_SECONDS
    for handler in logging.getLogger().handlers:
        while isinstance(handler, _DroppingHandler) and handler.queue.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.01)
