"""Pictures drawn on the spot."""

import base64
import io

from PIL import Image, ImageDraw


def drawing(colour, shape="circle", size=(512, 384)):
    image = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    pen = ImageDraw.Draw(image)
    {"circle": pen.ellipse, "square": pen.rectangle}[shape]((x - radius, y - radius, x + radius, y + radius), colour)
    return image


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def image_part(image, **options):
    return {"type": "image_url", "image_url": {"url": data_url(image), **options}}
