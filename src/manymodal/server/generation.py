"""The response to any request that generates, streamed or whole, which ends when its client leaves."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing

from fastapi.responses import Response
from sse_starlette import EventSourceResponse
from starlette.types import Receive, Scope, Send

from manymodal.core.request import Request
from manymodal.dialects.reply import Frame, Reply
from manymodal.runtime.served import Choice, ServedModel
from manymodal.server.errors import as_api_error, error_response

PING_SECONDS = 10

# ASCII, because some clients also split lines at U+2028 and U+0085.
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def _written(frames: Iterable[Frame]) -> bytes:
    return "".join(
        (f"event: {name}\n" if name else "") + f"data: {data if isinstance(data, str) else _encode(data)}\n\n"
        for data, name in frames
    ).encode()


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
            headers = {**self._reply.headers, **({"x-manymodal-dropped-turns": str(dropped)} if dropped else {})}
            if self._stream:
                events = self._server_sent_events(choices)
                return EventSourceResponse(
                    events,
                    headers=headers,
                    ping=PING_SECONDS,
                    ping_message_factory=self._ping,  # type: ignore[arg-type]
                )
            async with aclosing(self._model.stream(choices)) as collected:
                async for index, event in collected:
                    self._reply.collect(index, event)
            body = await asyncio.to_thread(self._whole_body)
            return Response(body, headers=headers, media_type="application/json")
        except Exception as error:
            return error_response(as_api_error(error), self._reply.error_body)

    def _ping(self) -> bytes:
        frame = self._reply.keep_alive()
        return _written([frame]) if frame else b": ping\n\n"

    def _whole_body(self) -> str:
        """A choice at a time, because one long call to the encoder would keep the GIL from the event loop."""
        reply = self._reply.whole()
        if "choices" not in reply:
            return _encode(reply)
        choices = ",".join(map(_encode, reply.pop("choices")))
        return f'{_encode(reply)[:-1]},"choices":[{choices}]}}'

    async def _server_sent_events(self, choices: Sequence[Choice]) -> AsyncGenerator[bytes, None]:
        try:
            if frames := self._reply.opening():
                yield _written(frames)
            async with aclosing(self._model.stream(choices)) as events:
                async for index, event in events:
                    if frames := self._reply.frames(index, event):
                        yield _written(frames)
            frames = self._reply.closing()
        except Exception as error:
            frames = [self._reply.failure(as_api_error(error))]
        if frames:
            yield _written(frames)
