"""What the workloads send. Every call draws fresh content, so a prefix cache helps only where a prefix is shared."""

import base64
import io
import random
import wave
from typing import Any

from PIL import Image, ImageDraw

Json = dict[str, Any]

_WORDS = (
    "harbor winter engine garden letter market river signal mountain library "
    "doctor bridge forest window captain village storm island mirror station "
    "farmer castle desert lantern painter tunnel orchard compass theater valley"
)
WORDS = _WORDS.split()
ASK = "\nWrite a very long story, at least ten paragraphs, that uses these words."
CLIP_RATE = 16_000


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def user(content: str | list[Json]) -> Json:
    return {"role": "user", "content": content}


def text(content: str) -> Json:
    return {"type": "text", "text": content}


def picture(size: tuple[int, int] = (512, 384)) -> Json:
    image = Image.new("RGB", (512, 384), "white")
    for _ in range(6):
        x, y = random.randrange(400), random.randrange(280)
        ImageDraw.Draw(image).ellipse((x, y, x + 100, y + 100), fill=tuple(random.randbytes(3)))
    image.resize(size).save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def clip(seconds: int) -> Json:
    """Noise, as 16-bit mono WAV."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, CLIP_RATE, 0, "NONE", ""))
        writer.writeframes(random.randbytes(2 * CLIP_RATE * seconds))
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}}
