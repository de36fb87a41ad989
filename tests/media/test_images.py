import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from manymodal.core.errors import InvalidRequest
from manymodal.media.images import FORMATS, decode_image
from tests.support.pictures import drawing, encoded

# What a camera stores so that each EXIF orientation shows the picture upright.
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def decoded(image, format="PNG", **options):
    result = decode_image(encoded(image, format, **options), "here")
    assert result.mode == "RGB"
    return np.asarray(result).astype(int)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation):
    upright = Image.new("RGB", (64, 32), "white")
    upright.paste("black", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = upright.transpose(STORED_AS[orientation]) if orientation > 1 else upright
    assert np.abs(decoded(stored, "JPEG", exif=exif, quality=100) - np.asarray(upright)).max() <= 2


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_laid_on_white(mode):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((0, 0), (0, 0, 0, 255))
    assert decoded(image.convert(mode)).tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize(("mode", "format"), [("L", "PNG"), ("1", "PNG"), ("CMYK", "JPEG")])
def test_other_modes_keep_their_tones(mode, format):
    pixels = decoded(drawing("black").convert(mode), format)
    assert (pixels[0, 0].min(), pixels[192, 256].max()) == (255, 0)


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    ramp = Image.fromarray(np.arange(0, 65536, 257, dtype=np.uint16)[None])
    assert decoded(ramp)[0, :, 0].tolist() == list(range(256))


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_decodes(format):
    assert np.abs(decoded(drawing("red"), format)[192, 256] - [255, 0, 0]).max() < 8


def test_unreadable_metadata_does_not_spoil_a_picture():
    assert decoded(drawing("red"), "WEBP", exif=b"Exif\0\0junk", lossless=True)[192, 256].tolist() == [255, 0, 0]


def png_declaring(width, height):
    data = bytearray(encoded(Image.new("1", (1, 1))))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not an image"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not an image"),
        (encoded(drawing("red"))[:400], "cut short"),
        (png_declaring(30000, 30000), "pixels"),
        (png_declaring(9000, 9000), "pixels"),
    ],
    ids=["empty", "svg", "truncated", "bomb", "just too large"],
)
def test_what_is_no_usable_image_is_refused_with_its_place(data, reason):
    with pytest.raises(InvalidRequest, match=reason) as raised:
        decode_image(data, "messages[1].content[2]")
    assert raised.value.param == "messages[1].content[2]"
