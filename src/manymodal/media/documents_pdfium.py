"""Reads one PDF from standard input, and writes its pages as JSON, or else the reason why not.

It runs as a process of its own, because pdfium is not thread-safe, and a bad file can make it hang or crash.
"""

import base64
import io
import json
import resource
import sys
from contextlib import suppress
from typing import Any

_LONG_SIDE = 1280
_MOST_PIXELS_A_POINT = 2
_GLANCE_SIDE = 256
# Pdfium ends lines as Windows does, and has marks of its own for a hyphen at the end of one.
_PLAIN_TEXT = str.maketrans({"\r": None, "\0": None, "\x02": "-", "\ufffe": "-"})


class _Refused(Exception):
    pass


def _picture(page: Any, side: int) -> Any:
    return page.render(scale=min(side / max(page.get_size()), _MOST_PIXELS_A_POINT)).to_pil().convert("RGB")


def _read_page(pdfium: Any, pdf: Any, index: int, with_pictures: bool) -> dict[str, Any]:
    page = pdf[index]
    if pdfium.raw.FPDFPage_GetAnnotCount(page):  # what was typed into a form is no part of the page's text until now
        pdfium.raw.FPDFPage_Flatten(page, pdfium.raw.FLAT_NORMALDISPLAY)
        page.close()
        page = pdf[index]
    if text := page.get_textpage().get_text_bounded().translate(_PLAIN_TEXT).strip():
        has_graphics = any(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]))
    else:  # letters may also be drawn as outlines, so only a look tells whether it is blank
        has_graphics = _picture(page, _GLANCE_SIDE).getcolors(1) is None
    picture = None
    if with_pictures:
        _picture(page, _LONG_SIDE).save(file := io.BytesIO(), "JPEG", quality=90)
        picture = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    page.close()
    return {"text": text, "has_graphics": has_graphics, "picture": picture}


def _read(data: bytes, with_pictures: bool, most_pages: int, most_characters: int) -> list[dict[str, Any]]:
    import pypdfium2 as pdfium  # type: ignore[import-untyped]

    try:
        pdf = pdfium.PdfDocument(data)
        if len(pdf) > most_pages:
            raise _Refused(f"the PDF has {len(pdf)} pages; the limit is {most_pages}. Send the pages that matter")
        pdf.init_forms()
        pages, size = [], 0
        for index in range(len(pdf)):
            pages.append(page := _read_page(pdfium, pdf, index, with_pictures))
            if (size := size + len(page["text"]) + len(page["picture"] or "")) > most_characters:
                raise _Refused(f"the PDF's pages take more than {most_characters:,} characters. Send fewer")
        return pages
    except pdfium.PdfiumError as error:
        is_locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        raise _Refused("the PDF needs a password. Send it unlocked" if is_locked else "the PDF is damaged") from None


def main(with_pictures: int, most_pages: int, most_characters: int, memory: int, seconds: int) -> None:
    for kind, most in ((resource.RLIMIT_AS, memory), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # the server's own limit is lower
            resource.setrlimit(kind, (most, most))
    data = sys.stdin.buffer.read()
    try:
        json.dump(_read(data, bool(with_pictures), most_pages, most_characters), sys.stdout)
    except _Refused as refusal:
        json.dump(str(refusal), sys.stdout)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
