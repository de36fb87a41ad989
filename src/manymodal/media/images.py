"""From an image file's bytes to the upright RGB picture that a person would see."""

import io
from collections.abc import Sequence

import numpy as np
import pillow_heif
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from manymodal.core.errors import InvalidRequest
from manymodal.media.time_limit import check_time

MAX_PIXELS = 80_000_000
# Pillow knows many more, some by running outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()


def decode_image(data: bytes, where: str) -> Image.Image:
    check_time(where)
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return _upright(image)
    except Image.DecompressionBombError:
        reason = f"the image has more than {MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        reason = f"the data is not an image in one of the formats {', '.join(FORMATS)}"
    except Exception as error:  # each of Pillow's decoders has errors of its own
        reason = f"the image is damaged or cut short ({error})"
    raise InvalidRequest(f"{where}: {reason}.", where)


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's exif_transpose also rewrites the other tags, and fails on the odd ones that cameras leave."""
    image.load()
    try:
        turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # unreadable metadata says nothing about the pixels
        turn = None
    return to_rgb(image) if turn is None else to_rgb(image).transpose(turn)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion would clip these to white or black.
        levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
        # Only 16-bit files say what white is. For the others, take the smallest usual scale that holds them.
        highest = float(levels.max())
        scales = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
        white = next((scale for scale in scales if highest <= scale), highest)
        image = Image.fromarray((levels / white * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def pixels_of(image: Image.Image) -> Tensor:
    """uint8 [3, height, width]: a quarter the size of floats, for pictures that wait in a cache or a queue."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def normalised(pixels: Tensor, mean: Sequence[float], deviation: Sequence[float]) -> Tensor:
    return (pixels / 255 - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(deviation).view(-1, 1, 1)
