"""The routes that render for the playground."""

import io
import json

import pytest
from PIL import ExifTags, Image

from manymodal.server.playground.rendering import MARKDOWN_BYTES
from tests.support.http import serving
from tests.support.pictures import encoded


def test_rendering_needs_the_key_is_bounded_and_is_not_in_the_api(scripted_model):
    with serving(scripted_model(), api_key="secret") as api:

        def post(kind, content, key="secret"):
            return api.http.post(f"/playground/{kind}", content=content, headers={"x-api-key": key})

        assert [post(kind, "a", "wrong").status_code for kind in ("markdown", "picture")] == [401, 401]
        assert post("markdown", "a" * (MARKDOWN_BYTES + 1)).status_code == 413
        assert post("markdown", "> " * 200 + "too deep").status_code == 400
        assert post("markdown", b"*a* \xff").json()[0]["node"][-2:] == [["em", {}, "a"], " \ufffd"]
        assert "playground" not in json.dumps(api.http.get("/openapi.json", headers={"x-api-key": "secret"}).json())

        (turned := Image.Exif())[ExifTags.Base.Orientation] = 6
        for format in ("WEBP", "TIFF", "HEIF"):
            reply = post("picture", encoded(Image.new("RGB", (64, 32)), format, exif=turned.tobytes()))
            assert Image.open(io.BytesIO(reply.content), formats=["JPEG"]).size == (32, 64)
        assert post("picture", "not one").status_code == 400


@pytest.mark.slow
def test_a_text_that_takes_too_long_is_given_up_and_the_next_is_rendered(scripted_model):
    with serving(scripted_model()) as api:
        assert api.http.post("/playground/markdown", content="a \\( " * 50_000).status_code == 400
        assert api.http.post("/playground/markdown", content="a").status_code == 200
