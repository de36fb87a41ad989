"""From an image file's bytes to the upright RGB picture that a person would see."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from manymodal.core.errors import InvalidRequest

MAX_PIXELS = 80_000_000
# Pillow knows many more, some by running outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def decode_image(data: bytes, where: str) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return _to_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        reason = f"the image has more than {MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        reason = f"the data is not an image in one of the formats {', '.join(FORMATS)}"
    except Exception as error:  # each of Pillow's decoders has errors of its own
        reason = f"the image is damaged or cut short ({error})"
    raise InvalidRequest(f"{where}: {reason}.", where)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion would clip these to white or black.
        levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode.startswith("I;16") else max(float(levels.max()), 1)
        image = Image.fromarray((levels / white * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
