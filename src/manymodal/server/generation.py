"""The response to any request that generates, streamed or whole, which ends when its client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any

from fastapi.responses import Response
from sse_starlette import EventSourceResponse
from sse_starlette.sse import SendTimeoutError
from starlette.types import Receive, Scope, Send

from manymodal.core.errors import DeadlineExceeded
from manymodal.core.request import Request
from manymodal.core.tasks import TaskRequest
from manymodal.dialects.reply import ReplyTo
from manymodal.server.departure import client_leaves
from manymodal.server.errors import error_response, noted_error
from manymodal.server.notice_headers import notice_headers
from manymodal.server.outbox import Outbox, encode, written
from manymodal.server.records import record_of
from manymodal.serving.catalog import Catalog
from manymodal.serving.hosted import Hosted
from manymodal.serving.progress import Accepted, Produced, Started

PING_SECONDS = 10
SEND_SECONDS = 60
# A load that fails within this time gets a status of its own. After it the stream opens, so that pings can flow.
_QUIET_LOAD_SECONDS = 4
_LONG_LISTS = ("choices", "data", "results", "segments", "words")


class GenerationResponse(Response):
    """Does its work while it is being sent, so that one scope covers the request's whole life."""

    def __init__(
        self,
        catalog: Catalog,
        hosted: Hosted,
        requests: Sequence[TaskRequest],
        reply: ReplyTo[Any],
        *,
        stream: bool,
        before_closing: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """The reply's end is held back until `before_closing` has returned."""
        super().__init__()
        self._catalog = catalog
        self._hosted = hosted
        self._requests = requests
        self._reply = reply
        self._before_closing = before_closing
        self._outbox = Outbox() if stream else None
        self._reply_headers: dict[str, str] = {}
        self._response: asyncio.Future[Response] = asyncio.get_running_loop().create_future()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        if isinstance(first := self._requests[0], Request):
            record.samples, record.comes_by_token = first.options.n, True
        with self._hosted.admit():
            work, departure = asyncio.create_task(self._work(scope)), asyncio.create_task(client_leaves(receive))
            try:
                await asyncio.wait((self._response, departure), return_when=asyncio.FIRST_COMPLETED)
                if departure.cancel():
                    await self._response.result()(scope, receive, send)
            except* SendTimeoutError:
                record.error = "client_too_slow"
            finally:
                departure.cancel()
                if work.cancel():
                    record.error = record.error or "client_left"

    async def _work(self, scope: Scope) -> None:
        try:
            await self._generate_in_time(scope)
            if self._before_closing:
                await self._before_closing()
            if self._outbox:
                self._outbox.put(self._reply.closing())
            else:
                self._response.set_result(await asyncio.to_thread(self._whole_response))
        except Exception as error:
            if self._outbox and self._response.done():
                self._outbox.put([self._reply.failure(noted_error(scope, error))])
            else:
                self._response.set_result(error_response(scope, error))
        if self._outbox:
            self._outbox.close()

    async def _generate_in_time(self, scope: Scope) -> None:
        seconds = self._catalog.settings.request_timeout
        try:
            async with asyncio.timeout(seconds):
                await self._generate(scope)
        except TimeoutError:
            raise DeadlineExceeded(f"The request did not finish within {seconds:g} s (--request-timeout).") from None

    async def _generate(self, scope: Scope) -> None:
        record = record_of(scope)
        async with AsyncExitStack() as scopes:
            async for step in await scopes.enter_async_context(
                aclosing(self._catalog.run(self._hosted, self._requests))
            ):
                match step:
                    case Accepted(dropped_turns, notices):
                        self._reply_headers |= notice_headers(notices, dropped_turns)
                        opener = asyncio.get_running_loop().call_later(_QUIET_LOAD_SECONDS, self._open_stream)
                        scopes.callback(opener.cancel)
                    case Started():
                        self._open_stream()
                    case Produced(index, event):
                        record.note(index, event.usage)
                        if not self._outbox:
                            self._reply.collect(index, event)
                        elif frames := self._reply.frames(index, event):
                            self._outbox.put(frames)
                            await self._outbox.wait_for_room()

    def _open_stream(self) -> None:
        if self._outbox and not self._response.done():
            self._outbox.put(self._reply.opening())
            stream = EventSourceResponse(
                self._outbox.read(),
                headers=self._reply_headers,
                ping=PING_SECONDS,
                ping_message_factory=self._ping,  # type: ignore[arg-type]
                send_timeout=SEND_SECONDS,
            )
            self._response.set_result(stream)

    def _ping(self) -> bytes:
        frame = self._reply.keep_alive() if self._outbox and self._outbox.is_empty else None
        return written([frame]) if frame else b": ping\n\n"

    def _whole_response(self) -> Response:
        self._reply_headers |= notice_headers(self._reply.notices())
        if (text := self._reply.plain_text()) is not None:
            return Response(text, headers=self._reply_headers, media_type="text/plain")
        return Response(self._whole_body(), headers=self._reply_headers, media_type="application/json")

    def _whole_body(self) -> str:
        """An item at a time, because one long call to the encoder would keep the GIL from the event loop."""
        reply = self._reply.whole()
        lists = [(key, reply.pop(key)) for key in _LONG_LISTS if key in reply]
        rest = "".join(f',"{key}":[{",".join(map(encode, items))}]' for key, items in lists)
        return f"{encode(reply)[:-1]}{rest}}}"
