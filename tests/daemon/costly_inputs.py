"""For the soak: requests that are small or wrong, and could still cost a server gigabytes or hold it up."""

import asyncio
import contextlib
import itertools
import json
import socket
import struct
import zlib

from tests.support import clips, pdfs
from tests.support.http import CHAT, COMPLETIONS, user
from tests.support.pictures import drawing, encoded, image_part

RESPONSES = "/v1/responses"


def blank_png(side):
    """In RGBA. Written by rows, since Pillow would hold all of its pixels."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer, row = zlib.compressobj(1), bytes(1 + 4 * side)
    pixels = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    header = struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def media_part(kind, data, **options):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": clips.url_of(data), **options}}


def half_files():
    """Each with the model that would take the whole."""
    sound, levels = clips.tone(8, rate=48000), range(0, 240, 2)
    audio = [clips.wav(sound, 48000, format=format) for format in ("AIFF", "CAF")]
    audio += [clips.wav(sound, 48000, "VORBIS", "OGG"), clips.compressed(sound, 48000, "ogg", "libopus")]
    video = [clips.video(levels, 25, format, codec) for format, codec in [("asf", "wmv2"), ("mpeg", "mpeg1video")]]
    first, *rest = (drawing(colour, size=(64, 48)) for colour in ("red", "blue", "green", "black"))
    video.append(encoded(first, "GIF", save_all=True, append_images=rest, duration=500))
    files = [*(("audio", "audio", data) for data in audio), *(("vision", "video", data) for data in video)]
    return [(model, media_part(kind, data[: len(data) // 2])) for model, kind, data in files]


class CostlyInputs:
    """For models named text, vision and audio."""

    def __init__(self, http, *, is_thorough):
        self.http, self.is_thorough, self.serial = http, is_thorough, itertools.count(1001)
        self.picture = media_part("image", blank_png(8900 if is_thorough else 4200), detail="low")
        self.halves = half_files()

    @property
    def actions(self):
        return [
            self.vast_pattern,
            self.wrong_types,
            self.silent_sockets,
            self.hanging_urls,
            self.cut_files,
            self.many_parts,
            self.chain_with_tools,
            self.vast_pictures,
            self.vast_reply,
            *([self.long_texts, self.tiny_parts, self.documents] if self.is_thorough else []),
        ]

    async def post(self, route, statuses, model="text", **fields):
        """Loads are made to fail now and then, so such a request is sent again."""
        body = json.dumps({"model": model, **fields})
        while (reply := await self.http.post(route, content=body)).status_code == 507:
            assert "injected" in reply.text
        assert reply.status_code in statuses, reply.text[:500]
        return reply.json()

    def chat(self, statuses, model="text", parts=(), **fields):
        return self.post(CHAT, statuses, model, messages=[user([*parts, "What?"])], max_tokens=2, **fields)

    async def vast_pattern(self):
        await self.chat([400], guided_regex=f"(a{{1000}}){{{next(self.serial)}}}")

    async def wrong_types(self):
        keys = dict.fromkeys(map(str, range(200_000)), True)
        for fields in ({"stop": [1] * 500_000}, {"stop": [1] * 1_900_000}, {"logit_bias": dict.fromkeys(keys, "x")}):
            await self.chat([400, 413], **fields)
        await self.post(RESPONSES, [400, 413], input="Hi", metadata=keys)

    async def silent_sockets(self):
        with contextlib.ExitStack() as crowd:
            for _ in range(1030):
                _, writer = await asyncio.open_connection(self.http.base_url.host, self.http.base_url.port)
                crowd.callback(writer.close)
            await self.chat([200])

    async def hanging_urls(self):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            part = {"type": "image_url", "image_url": f"http://127.0.0.1:{silent.getsockname()[1]}/picture.png"}
            waiting = [asyncio.create_task(self.chat([400], "vision", [part])) for _ in range(24)]
            await self.chat([200], "vision", [image_part(drawing("red", size=(64, 48)))])
            for request in waiting:
                request.cancel()
            await asyncio.wait(waiting)

    async def cut_files(self):
        for model, part in self.halves:
            await self.chat([400], model, [part])

    async def many_parts(self):
        for _ in range(2 if self.is_thorough else 1):
            items = [user([f"Note {next(self.serial)}", *[""] * 15_999])]
            assert (await self.post(RESPONSES, [200], input=items, max_output_tokens=2))["store"]

    async def chain_with_tools(self):
        tool = {"type": "function", "name": "f", "notes": "Not for the model. " * 2600}
        fields, previous = {"tools": [tool], "tool_choice": "none", "truncation": "auto", "max_output_tokens": 2}, None
        for _ in range(3):
            reply = await self.post(RESPONSES, [200], input="Go on.", previous_response_id=previous, **fields)
            assert reply["store"]
            previous = reply["id"]

    async def vast_pictures(self):
        await asyncio.gather(*(self.chat([200], "vision", [self.picture]) for _ in range(8 if self.is_thorough else 1)))

    async def long_texts(self):
        chats = (self.chat([400], parts=["1 " * 100_000]) for _ in range(8))
        await asyncio.gather(*chats, self.post("/tokenize", [200], prompt="1 " * 999_000))

    async def tiny_parts(self):
        await asyncio.gather(*(self.chat([200, 429], parts=[""] * 2000) for _ in range(16)))

    async def documents(self):
        files = (pdfs.b64(pdfs.pdf(pdfs.words(f"Note {next(self.serial)}"))) for _ in range(3))
        await asyncio.gather(*(self.chat([200], parts=[{"type": "file", "file": {"file_data": f}}]) for f in files))

    async def vast_reply(self):
        await self.post(COMPLETIONS, [400], prompt=[[7] * 500] * 2, echo=True, logprobs=20, n=128, max_tokens=1)
