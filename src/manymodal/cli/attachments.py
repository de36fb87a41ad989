"""Turns a file into part of a message. Its kind is read from its bytes, as the daemon will read it."""

import base64
import contextlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manymodal.cli.terminal import CommandError
from manymodal.media.pdf_signature import is_pdf

_PART_MIB = 50
READ_BYTES = (_PART_MIB << 20) + 1  # enough to tell that a file is too large


@dataclass(frozen=True)
class Attachment:
    name: str
    kind: str  # text, PDF, image, audio or video
    content: str  # the text, or a data URL

    @property
    def modality(self) -> str:
        """What a model must take. Any can be given a PDF's text."""
        return "text" if self.kind == "PDF" else self.kind

    def part(self, *, low_detail: bool) -> dict[str, Any]:
        if self.kind == "text":
            return {"type": "text", "text": f"{self.name}:\n{self.content}\n\n"}
        detail = {"detail": "low"} if low_detail and self.kind in ("image", "PDF") else {}
        if self.kind == "PDF":
            return {"type": "file", "file": {"filename": self.name, "file_data": self.content}, **detail}
        return {"type": f"{self.kind}_url", f"{self.kind}_url": {"url": self.content, **detail}}


def _text_in(data: bytes) -> str | None:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


def _media_kind(data: bytes) -> str | None:
    import av
    import pillow_heif
    from PIL import Image

    pillow_heif.register_heif_opener()
    try:
        with Image.open(io.BytesIO(data)) as image:
            if image.format != "MPEG":  # which Pillow recognises, though it is video
                return "image"
    except Image.DecompressionBombError:
        return "image"  # the daemon will say what its limit is
    except (OSError, ValueError):
        pass
    with (
        contextlib.suppress(av.FFmpegError, OSError, ValueError),
        av.open(io.BytesIO(data), "r", container_options={"protocol_whitelist": "none"}, metadata_errors="ignore") as f,
    ):
        if any(not stream.disposition & av.stream.Disposition.attached_pic for stream in f.streams.video):
            return "video"
        return "audio" if f.streams.audio else None
    return None


def _data_url(data: bytes) -> str:
    return f"data:;base64,{base64.b64encode(data).decode()}"


def from_bytes(name: str, data: bytes) -> Attachment:
    if not data:
        raise CommandError(f"{name} is empty.")
    if len(data) >= READ_BYTES:
        raise CommandError(f"{name} is larger than the limit of {_PART_MIB} MiB.")
    if is_pdf(data):  # which may well be valid UTF-8
        return Attachment(name, "PDF", _data_url(data))
    if (text := _text_in(data)) is not None:
        return Attachment(name, "text", text)
    if kind := _media_kind(data):
        return Attachment(name, kind, _data_url(data))
    raise CommandError(f"{name} is not an image, audio, video or UTF-8 text. If it is text, save it as UTF-8.")


def from_file(path: Path) -> Attachment:
    try:
        with path.expanduser().open("rb") as file:
            return from_bytes(path.name, file.read(READ_BYTES))
    except (OSError, RuntimeError) as error:  # the second is for an unknown ~user
        raise CommandError(f"{path} cannot be read: {getattr(error, 'strerror', 'No such user')}.") from error
