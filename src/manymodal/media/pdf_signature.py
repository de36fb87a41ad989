"""Tells a PDF by its bytes. It imports nothing, so that the terminal client starts quickly."""


def is_pdf(data: bytes) -> bool:
    """Readers allow a kilobyte of anything before the header. A text may also just mention it."""
    return data.startswith(b"%PDF-") or (b"%PDF-" in data[:1024] and b"endobj" in data and b"%%EOF" in data)
