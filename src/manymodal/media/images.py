"""From an image file's bytes to the upright RGB picture that a person would see."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
import pillow_heif
import torch
from PIL import ExifTags, Image, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError
from torch import Tensor

from manymodal.core.errors import InvalidRequest
from manymodal.media.allowance import DECODING, LARGEST_JOB_BYTES
from manymodal.media.framing.picture_files import mended_picture
from manymodal.media.rgb import Size, shrunk_rgb
from manymodal.media.time_limit import check_time
from manymodal.media.unusable import Unusable

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # resizing takes memory for every row and column
ORDINARY_PIXELS = 1 << 24  # a picture up to this size reaches a model's own resizing untouched
# Pillow knows many more, some by running outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")

# The most bytes for each pixel that decoding was measured to take.
_DECODER_BYTES = {"PNG": 4, "JPEG": 4, "MPO": 4, "BMP": 4, "GIF": 4, "TIFF": 8, "WEBP": 16, "AVIF": 16, "HEIF": 5}
_RESIZING_BYTES = 12  # for each pixel that a family is given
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
# malloc maps blocks this large one by one. Smaller ones stay in each thread's heap, where ulimit counts them for good.
Image.core.set_block_size(64 << 20)  # type: ignore[attr-defined]


class Picture:
    """A file whose header has been read. If it is huge, it is decoded to not much more than `wanted` pixels."""

    def __init__(self, data: bytes, where: str, wanted: int = MAX_PIXELS) -> None:
        self._data, self._where = data, where
        # Pillow fills a GIF's canvas as it opens it.
        with DECODING.reserved(2 * len(data) + 2 * MAX_PIXELS * data.startswith(b"GIF8")), self._opened() as image:
            self._factor = reduction(image.size, wanted)
            self.pixels = image.width * image.height // self._factor**2
            decoder = _decoder_bytes(image)
            self.memory = 2 * len(data) + decoder + _RESIZING_BYTES * self.pixels
            if decoder > LARGEST_JOB_BYTES:
                raise Unusable(f"decoding it would take {decoder >> 20:,} MiB. Send it smaller, or as a JPEG or PNG")

    def decode(self) -> tuple[Image.Image, Size]:
        """With the size, once upright, that it was sent at. The caller must have reserved its `memory`."""
        with self._opened() as image:
            size, factor = image.size, self._factor
            if factor > 1 and isinstance(image, JpegImagePlugin.JpegImageFile):
                image.draft(None, (size[0] // factor, size[1] // factor))  # its decoder shrinks it for nothing
                factor //= round(max(size) / max(image.size))
            else:
                image.load()
                size = image.size  # which a TIFF's orientation may just have changed
            rgb = shrunk_rgb(image, max(1, factor))
            turn = _turn(image)
        if turn is None:
            return rgb, size
        is_sideways = turn not in (_TO_UPRIGHT[2], _TO_UPRIGHT[3], _TO_UPRIGHT[4])
        return rgb.transpose(turn), (size[1], size[0]) if is_sideways else size

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        check_time(self._where)
        try:
            with closing(Image.open(io.BytesIO(mended_picture(self._data)), formats=FORMATS)) as image:
                if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                    raise Image.DecompressionBombError
                yield image
            return
        except Image.DecompressionBombError:
            reason = f"the image has more than {MAX_PIXELS:,} pixels, or more than {MAX_SIDE:,} along a side"
        except UnidentifiedImageError:
            reason = f"the data is not an image in one of the formats {', '.join(FORMATS)}"
        except Unusable as error:
            reason = str(error)
        except MemoryError:  # the server's fault, not the file's
            raise
        except Exception as error:  # each of Pillow's decoders has errors of its own
            reason = f"the image is damaged or cut short ({error})"
        raise InvalidRequest(f"{self._where}: {reason}.", self._where)


@contextmanager
def decoded_image(data: bytes, where: str, wanted: int = MAX_PIXELS) -> Iterator[tuple[Image.Image, Size]]:
    """Waits for the memory to decode it and to resize it in the block, at whose end the image is closed."""
    picture = Picture(data, where, wanted)
    with DECODING.reserved(picture.memory):
        image, size = picture.decode()
        with closing(image):
            yield image, size


def decode_image(data: bytes, where: str, wanted: int = MAX_PIXELS) -> Image.Image:
    picture = Picture(data, where, wanted)
    with DECODING.reserved(picture.memory):
        return picture.decode()[0]


def reduction(size: Size, wanted: int) -> int:
    """By what whole factor to shrink. Where it can, it leaves a half for the model's own, finer filter."""
    if (pixels := size[0] * size[1]) <= ORDINARY_PIXELS:
        return 1
    spare = math.sqrt(pixels / wanted)
    return max(1, min(int(spare), max(2, int(spare / 2)), min(size)))


def _decoder_bytes(image: Image.Image) -> int:
    pixels, each = image.width * image.height, _DECODER_BYTES[image.format or "PNG"]
    if image.info.get("progressive"):  # every coefficient is kept until the last scan
        each += 2 * len(image.getbands())
    if image.format == "HEIF":  # its planes, and the same again as RGB
        bands = len(image.getbands())
        planes = bands - (image.info.get("chroma") == 420)
        each += (planes + bands) * (2 if image.info.get("bit_depth", 8) > 8 else 1)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        tags = image.tag_v2
        rows = min(image.height, tags.get(TiffImagePlugin.ROWSPERSTRIP, image.height))
        block = tags.get(TiffImagePlugin.TILEWIDTH, image.width) * tags.get(TiffImagePlugin.TILELENGTH, rows)
        return max(pixels * each, 4 * pixels + block * max(4, sum(tags.get(TiffImagePlugin.BITSPERSAMPLE, ())) // 8))
    return pixels * each


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Pillow's exif_transpose also rewrites the other tags, and fails on the odd ones that cameras leave."""
    try:
        return _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # unreadable metadata says nothing about the pixels
        return None


def pixels_of(image: Image.Image) -> Tensor:
    """uint8 [3, height, width]: a quarter the size of floats, for pictures that wait in a cache or a queue."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def normalised(pixels: Tensor, mean: Sequence[float], deviation: Sequence[float]) -> Tensor:
    return (pixels / 255 - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(deviation).view(-1, 1, 1)
