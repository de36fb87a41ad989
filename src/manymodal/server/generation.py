"""The response to a chat or completions request, streamed or whole, which ends when its client leaves."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from fastapi.responses import Response
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.types import Receive, Scope, Send

from manymodal.core.request import Request
from manymodal.dialects.reply import Json, Reply, error_body
from manymodal.runtime.served import Choice, ServedModel
from manymodal.server.errors import as_api_error, error_response

PING_SECONDS = 10

# ASCII, because some clients also split lines at U+2028 and U+0085.
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def _event(data: Json) -> bytes:
    return f"data: {_encode(data)}\n\n".encode()


async def _client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class GenerationResponse(Response):
    """Does its work while it is being sent, so that one scope covers the request's whole life."""

    def __init__(self, model: ServedModel, requests: Sequence[Request], reply: Reply, *, stream: bool) -> None:
        super().__init__()
        self._model = model
        self._requests = requests
        self._reply = reply
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._model.admit():
            work, departure = asyncio.create_task(self._respond()), asyncio.create_task(_client_leaves(receive))
            try:
                done, _ = await asyncio.wait((work, departure), return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
                departure.cancel()
            if departure not in done:
                await work.result()(scope, receive, send)

    async def _respond(self) -> Response:
        try:
            choices = await self._model.prepare(self._requests)
            dropped = choices[0][0].dropped_turns
            headers = {"x-manymodal-dropped-turns": str(dropped)} if dropped else {}
            if self._stream:
                ping = ServerSentEvent(comment="ping", sep="\n")
                events = self._server_sent_events(choices)
                return EventSourceResponse(
                    events, headers=headers, sep="\n", ping=PING_SECONDS, ping_message_factory=lambda: ping
                )
            async with aclosing(self._model.stream(choices)) as collected:
                async for index, event in collected:
                    self._reply.collect(index, event)
            body = await asyncio.to_thread(self._whole_body)
            return Response(body, headers=headers, media_type="application/json")
        except Exception as error:
            return error_response(as_api_error(error))

    def _whole_body(self) -> str:
        """A choice at a time, because one long call to the encoder would keep the GIL from the event loop."""
        reply = self._reply.whole()
        choices = ",".join(map(_encode, reply.pop("choices")))
        return f'{_encode(reply)[:-1]},"choices":[{choices}]}}'

    async def _server_sent_events(self, choices: Sequence[Choice]) -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(self._model.stream(choices)) as events:
                async for index, event in events:
                    for chunk in self._reply.chunks(index, event):
                        yield _event(chunk)
        except Exception as error:
            yield _event(error_body(as_api_error(error)))
            return
        if usage := self._reply.usage_chunk():
            yield _event(usage)
        yield b"data: [DONE]\n\n"
