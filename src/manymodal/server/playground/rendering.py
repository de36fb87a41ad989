"""What the page cannot do for itself: Markdown, and pictures as the models see them. These are not public routes."""

import asyncio
import io
import json
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from fastapi import APIRouter, Request
from fastapi.responses import Response

from manymodal.core.errors import BodyTooLarge, InvalidRequest, QueueFull
from manymodal.media.images import decoded_image
from manymodal.server.bodies import read_bytes
from manymodal.server.playground import markup
from manymodal.server.records import record_of

router = APIRouter(include_in_schema=False)

MARKDOWN_BYTES = 256 << 10
_MOST_WAITING = 16
_PICTURE_SIDE = 1600


class _Queue:
    """Work for one thread, off the event loop, of which only so much may wait."""

    def __init__(self, name: str, work: Callable[[bytes], bytes]) -> None:
        self._work = work
        self._thread = ThreadPoolExecutor(1, name)
        self._room = threading.Semaphore(_MOST_WAITING)

    async def run(self, data: bytes) -> bytes:
        if not self._room.acquire(blocking=False):
            raise QueueFull("The server has too much to render. Try again shortly.")
        try:
            return await asyncio.wrap_future(self._thread.submit(self._work, data))
        finally:
            self._room.release()


class _MarkupProcess:
    """Parsing is pure Python, so in this process it would hold the GIL against generation."""

    _process: subprocess.Popen[bytes] | None = None

    def render(self, text: bytes) -> bytes:
        if not self._process:
            command, pipe = [sys.executable, "-P", "-m", markup.__name__], subprocess.PIPE
            # In a session of its own, so that Ctrl-C drains the server and leaves this to finish.
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(text.decode(errors="replace")).encode() + b"\n")
            self._process.stdin.flush()
        if not (answer := self._process.stdout.readline()).endswith(b"\n"):  # it ran out of time
            self._process.communicate()
            self._process, answer = None, b""
        if not answer.strip():
            raise InvalidRequest("The text is too intricate to render.")
        return answer


def _upright_jpeg(data: bytes) -> bytes:
    with decoded_image(data, "The picture", _PICTURE_SIDE**2) as (image, _):
        image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


_texts = _Queue("markdown", _MarkupProcess().render)
_pictures = _Queue("previews", _upright_jpeg)


@router.post("/playground/markdown")
async def markdown(request: Request) -> Response:
    record_of(request.scope).is_routine = True
    if len(text := await read_bytes(request)) > MARKDOWN_BYTES:
        raise BodyTooLarge(f"A text of over {MARKDOWN_BYTES >> 10} KiB is not rendered.")
    return Response(await _texts.run(text), media_type="application/json")


@router.post("/playground/picture")
async def picture(request: Request) -> Response:
    return Response(await _pictures.run(await read_bytes(request)), media_type="image/jpeg")
