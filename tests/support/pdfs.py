"""PDFs written on the spot. Each page is the operators that draw it."""

import base64
import zlib

# A picture of four grey dots, over the whole page.
SCAN = b"q 200 0 0 100 0 0 cm BI /W 2 /H 2 /CS /G /BPC 8 /F /AHx ID 00ffff00> EI Q\n"
OUTLINES = b"20 20 m 60 80 l 100 20 l f\n"
WHITE = b"1 g 0 0 200 100 re f 0 g\n"


def words(*lines):
    return b"BT /F 10 Tf 12 TL 10 90 Td " + b" ".join(b"(%s) '" % line.encode("cp1252") for line in lines) + b" ET\n"


def _stream(content, entries=b""):
    packed = zlib.compress(content)
    return b"<< %s /Filter /FlateDecode /Length %d >>\nstream\n%s\nendstream" % (entries, len(packed), packed)


def pdf(*pages, typed=None, trailer=b""):
    """`typed` is what has been filled into a form's field on every page."""
    fonts = b"/Resources << /Font << /F 3 0 R >> >>"
    kids = b" ".join(b"%d 0 R" % (6 + 2 * index) for index in range(len(pages)))
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R %s >>" % (b"/AcroForm << /Fields [4 0 R] >>" if typed else b""),
        b"<< /Type /Pages /Kids [%s] /Count %d /MediaBox [0 0 200 100] >>" % (kids, len(pages)),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
        b"<< /Subtype /Widget /FT /Tx /T (field) /V (%s) /F 4 /Rect [0 0 200 50] /AP << /N 5 0 R >> >>"
        % (typed or "").encode(),
        _stream(words(typed or ""), b"/Subtype /Form /BBox [0 0 200 100] " + fonts),
    ]
    for content in pages:
        annotations = b"/Annots [4 0 R]" if typed else b""
        objects.append(
            b"<< /Type /Page /Parent 2 0 R %s /Contents %d 0 R %s >>" % (fonts, len(objects) + 2, annotations)
        )
        objects.append(_stream(content))
    file, table = bytearray(b"%PDF-1.4\n"), [b"0000000000 65535 f \n"]
    for number, body in enumerate(objects, 1):
        table.append(b"%010d 00000 n \n" % len(file))
        file += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    ending = b"trailer\n<< /Size %d /Root 1 0 R %s >>\nstartxref\n%d\n%%%%EOF\n" % (len(table), trailer, len(file))
    return bytes(file) + b"xref\n0 %d\n" % len(table) + b"".join(table) + ending


def b64(data):
    return base64.b64encode(data).decode()
