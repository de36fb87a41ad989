"""What a connection may cost while the server waits for its client, and how many there may be."""

import asyncio
import contextlib
import json
import logging
import sys
import time
from collections import deque
from typing import Any

import httptools
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from manymodal.config.settings import Settings
from manymodal.core.errors import ApiError, ClientTooSlow, InvalidRequest, QueueFull
from manymodal.dialects.reply import error_body
from manymodal.server.errors import error_response
from manymodal.server.records import PROBES

log = logging.getLogger(__name__)

HEAD_SECONDS = 25
IDLE_SECONDS = 75  # after a reply. Longer than a proxy's usual 60 s, or it would reuse a connection as that closes
HEAD_BYTES = 64 << 10
HEADERS = 256
PIPELINED_REQUESTS = 32
CONNECTIONS = 4096
UNREAD_BYTES = 256 << 20  # of all finished replies together
_SPARE_CONNECTIONS = 16  # beyond the cap, so that probes get in while all the others are busy
_FILES = 65_536
_WARNING_SECONDS = 60
_IS_OVER_THE_CAP = "manymodal.is_over_the_cap"


class HeadTooLarge(InvalidRequest):
    status = 431
    code = "request_too_large"


def raise_file_limit() -> int:
    """Returns how many files the process may now have open."""
    if sys.platform == "win32":
        return _FILES
    import resource

    soft, hard = (_FILES if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < (wanted := min(hard, _FILES)):
        with contextlib.suppress(ValueError, OSError):  # a system may allow less than its hard limit says
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            return wanted
    return soft


def connection_cap(settings: Settings, files: int) -> int:
    """Enough to fill every model's queue, but a quarter of the files are left for weights, downloads and the store."""
    queued = sum(settings.completed(entry).max_num_queued_reqs for entry in settings.models)
    return min(max(CONNECTIONS, 2 * queued), files * 3 // 4)


class Connections:
    """All of a server's connections. At the cap, the one whose client has been silent longest makes way."""

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._busy: set[Connection] = set()  # with a whole request to answer
        self._waiting: dict[Connection, None] = {}  # for their clients, the longest first
        self._unread: dict[Connection, None] = {}  # with part of a finished reply still to send, the oldest first
        self._warned: dict[str, float] = {}

    def opened(self, connection: "Connection") -> None:
        self.waits(connection)
        while len(self._busy) + len(self._waiting) > self._cap and len(self._waiting) > _SPARE_CONNECTIONS:
            self._warn("The cap of %d connections has been reached. The longest silent are being closed.", self._cap)
            self._drop(next(iter(self._waiting)))

    def waits(self, connection: "Connection") -> None:
        self._busy.discard(connection)
        self._waiting.pop(connection, None)
        self._waiting[connection] = None

    def works(self, connection: "Connection") -> None:
        self._waiting.pop(connection, None)
        self._busy.add(connection)

    def closed(self, connection: "Connection") -> None:
        self._busy.discard(connection)
        self._waiting.pop(connection, None)
        self._unread.pop(connection, None)

    def admits_a_request(self) -> bool:
        if is_full := len(self._busy) >= self._cap:
            self._warn("The cap of %d connections has been reached, and all are busy. Requests get a 429.", self._cap)
        return not is_full

    def left_unread(self, connection: "Connection") -> None:
        self._unread.pop(connection, None)
        sizes = {other: size for other in self._unread if (size := other.transport.get_write_buffer_size())}
        self._unread = dict.fromkeys([*sizes, connection])
        total = sum(sizes.values()) + connection.transport.get_write_buffer_size()
        for oldest, size in sizes.items():
            if total <= UNREAD_BYTES:
                break
            self._warn("Clients have left %d MiB of replies unread. The oldest are being closed.", UNREAD_BYTES >> 20)
            self._drop(oldest)
            total -= size

    def _drop(self, connection: "Connection") -> None:
        self.closed(connection)
        connection.transport.abort()

    def _warn(self, message: str, limit: int) -> None:
        if (now := time.monotonic()) >= self._warned.get(message, -_WARNING_SECONDS) + _WARNING_SECONDS:
            self._warned[message] = now
            log.warning(message, limit)


class Connection(HttpToolsProtocol):
    """uvicorn's own protocol bounds neither the time nor the size of a head, nor the requests that it queues."""

    def __init__(self, everyone: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._everyone = everyone
        self._deadline: asyncio.TimerHandle | None = None
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._head_bytes = 0  # or those of a chunk's framing or a trailer, which the parser also keeps
        self._is_mid_request = self._is_idle = False
        self._refusal: ApiError | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head(is_idle=False)
        self._everyone.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        self._everyone.closed(self)
        for cycle in self._unanswered:  # uvicorn tells only the last of a pipeline
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            room = HEAD_BYTES - self._head_bytes
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + piece[upgrade.args[0] :] + data
                self._head_bytes = 0
            except httptools.HttpParserError:  # or one of the methods below has stopped the parser
                self._refuse(self._refusal or InvalidRequest("The request is not valid HTTP/1.1."))
            if self._head_bytes >= HEAD_BYTES:
                self._refuse(HeadTooLarge(f"The request's URL and headers are larger than {HEAD_BYTES >> 10} KiB."))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_mid_request = True
        if self._is_idle:
            self._await_head(is_idle=False)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= HEADERS:
            self._refusal = HeadTooLarge(f"The request has more than {HEADERS} headers.")
            raise self._refusal
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self._unanswered) >= PIPELINED_REQUESTS or self.parser.get_method() == b"CONNECT":
            raise InvalidRequest("This connection cannot go on.")
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self.flow.resume_reading()  # or a client that has sent a request ahead could leave unnoticed
        self._cancel_deadline()
        self._unanswered.append(self.cycle)
        self.scope[_IS_OVER_THE_CAP] = not self._everyone.admits_a_request()  # type: ignore[literal-required]
        self._note_progress()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._note_progress()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            self._is_mid_request = False
            if not self._unanswered:  # it was answered before its body had come
                self._await_head(is_idle=True)
            self._note_progress()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unanswered.popleft()
        if not self._unanswered:
            self._await_head(is_idle=not self._is_mid_request)
        self._note_state()
        if self.transport.get_write_buffer_size():
            self._everyone.left_unread(self)

    def timeout_keep_alive_handler(self) -> None:
        """The deadline for the next head stands in for it."""

    def _head_without_upgrade(self) -> bytes:
        """To be parsed again. Java's client offers HTTP/2 by default, and the parser would then skip the body."""
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join([start, *(b"%s:%s" % pair for pair in self.headers if pair[0] != b"upgrade"), b"", b""])

    def _note_progress(self) -> None:
        self._head_bytes = 0
        self._note_state()

    def _note_state(self) -> None:
        is_busy = self._unanswered and not self._unanswered[0].more_body
        (self._everyone.works if is_busy else self._everyone.waits)(self)

    def _await_head(self, *, is_idle: bool) -> None:
        self._cancel_deadline()
        self._is_idle = is_idle
        self._deadline = self.loop.call_later(IDLE_SECONDS if is_idle else HEAD_SECONDS, self._give_up)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    def _give_up(self) -> None:
        if self._head_bytes:
            self._refuse(ClientTooSlow(f"The request's headers did not arrive within {HEAD_SECONDS} s."))
        self.transport.close()  # without a word if it is idle, or its next request would take that for the reply

    def _refuse(self, error: ApiError) -> None:
        is_owed_another = self._unanswered and (self._unanswered[0].response_started or not self.cycle.more_body)
        if not is_owed_another and not self.transport.is_closing():
            body = json.dumps(error_body(error)).encode()
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[error.status] + head + body)
        self.transport.close()


class RefuseOverTheCap:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get(_IS_OVER_THE_CAP) and scope["path"] not in PROBES:
            refusal = QueueFull("All of the server's connections are busy. Try again shortly.")
            return await error_response(scope, refusal)(scope, receive, send)
        await self._app(scope, receive, send)
