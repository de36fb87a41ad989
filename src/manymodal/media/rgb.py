"""Turns a picture of any mode into 8-bit RGB on white."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Size = tuple[int, int]

_STRIP_PIXELS = 1 << 20
_AVERAGED_MODES = ("RGB", "RGBA", "L", "LA", "CMYK")  # the others' values are no levels, or need scaling first


def shrunk_rgb(image: Image.Image, factor: int = 1) -> Image.Image:
    """A new image. It is made a strip at a time, since converting takes several times the size of what is converted."""
    result = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
    white = _white_level(image) if image.mode.startswith("I") or image.mode == "F" else None
    shrinks_first = image.mode in _AVERAGED_MODES and "transparency" not in image.info
    for top, strip in _strips(image, factor):
        if factor == 1:
            strip = _rgb(strip, white)
        else:
            strip = _rgb(strip.reduce(factor), white) if shrinks_first else _rgb(strip, white).reduce(factor)
        result.paste(strip, (0, top // factor))
    return result


def _strips(image: Image.Image, factor: int) -> Iterator[tuple[int, Image.Image]]:
    rows = factor * max(1, _STRIP_PIXELS // (image.width * factor))
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _levels(strip: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.asarray(strip, dtype=np.float32))


def _white_level(image: Image.Image) -> float:
    """Only 16-bit files say what white is. For the others, it is the smallest usual scale that holds them."""
    highest = max(float(_levels(strip).max()) for _, strip in _strips(image, 1))
    scales = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    return next((scale for scale in scales if highest <= scale), highest)


def _rgb(strip: Image.Image, white: float | None) -> Image.Image:
    if white is not None:  # Pillow's own conversion would clip these to white or black
        strip = Image.fromarray((_levels(strip) / white * 255).round().clip(0, 255).astype(np.uint8))
    if strip.has_transparency_data:
        strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
    return strip if strip.mode == "RGB" else strip.convert("RGB")
