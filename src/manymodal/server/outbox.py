"""What a stream has produced and its client has yet to read. The model never waits long for a client."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Iterable

from manymodal.core.errors import ClientTooSlow
from manymodal.dialects.reply import Frame

BUFFER_BYTES = 4 << 20
_GRACE_SECONDS = 2

# ASCII, because some clients also split lines at U+2028 and U+0085.
encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def written(frames: Iterable[Frame]) -> bytes:
    return "".join(
        (f"event: {name}\n" if name else "") + f"data: {data if isinstance(data, str) else encode(data)}\n\n"
        for data, name in frames
    ).encode()


class Outbox:
    def __init__(self) -> None:
        self._unread = bytearray()
        self._closed = False
        self._filled, self._emptied = asyncio.Event(), asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not self._unread

    def put(self, frames: Iterable[Frame]) -> None:
        self._unread += written(frames)
        self._filled.set()

    async def wait_for_room(self) -> None:
        if len(self._unread) <= BUFFER_BYTES:
            return
        self._emptied.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._emptied.wait(), _GRACE_SECONDS)
        if self._unread:
            raise ClientTooSlow(f"The client fell more than {BUFFER_BYTES >> 20} MiB behind this stream.")

    def close(self) -> None:
        self._closed = True
        self._filled.set()

    async def read(self) -> AsyncGenerator[bytes, None]:
        while self._unread or not self._closed:
            await self._filled.wait()
            self._filled.clear()
            if self._unread:
                data, self._unread = bytes(self._unread), bytearray()
                self._emptied.set()
                yield data
