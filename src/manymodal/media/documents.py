"""From a document's bytes to its text, or to a PDF's pages."""

import codecs
import io
import re

from manymodal.core.errors import InvalidRequest
from manymodal.media.documents_pdf import Page, read_pdf
from manymodal.media.pdf_signature import is_pdf

_CHARSET = re.compile(r';\s*charset="?([\w.:-]+)')
_NOT_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape")  # though Python has them as codecs


def read_document(data: bytes, url: str, where: str, *, with_pictures: bool) -> str | tuple[Page, ...]:
    if is_pdf(data):
        return read_pdf(data, where, with_pictures=with_pictures)
    label = url[:2048].lower()
    is_inline = label.startswith("data:")
    label = label.partition("," if is_inline else "?")[0]
    if label.startswith("data:application/pdf") or label.endswith(".pdf"):
        raise InvalidRequest(f"{where}: the file is given as a PDF, but is not one.", where)
    stated = _CHARSET.search(label) if is_inline else None
    return _text(data, stated[1][:40] if stated else "utf-8", where)


def _text(data: bytes, charset: str, where: str) -> str:
    try:
        if codecs.lookup(charset).name in _NOT_CHARSETS:
            raise LookupError
        text = io.TextIOWrapper(io.BytesIO(data), charset).read()  # which makes all line endings alike
        text.encode()  # UTF-7 can give half a character
        if "\0" not in text:
            return text.removeprefix("\ufeff")
    except LookupError:
        raise InvalidRequest(f"{where}: '{charset}' is not a known charset.", where) from None
    except UnicodeError:
        pass
    raise InvalidRequest(
        f"{where}: the file is neither a PDF nor {charset} text. Convert it to one of those, or state its encoding, "
        "as in data:text/plain;charset=windows-1252;base64,<data>.",
        where,
    )
