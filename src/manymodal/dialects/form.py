"""Reading a multipart form that is already in memory."""

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest

Form = dict[str, list[bytes]]


class _Reader:
    def __init__(self) -> None:
        self.form: Form = {}
        self.is_whole = False
        self._disposition, self._header, self._value = b"", bytearray(), bytearray()
        self._pieces: list[memoryview] = []

    def read(self, raw: bytes, boundary: bytes) -> None:
        MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": lambda data, start, end: self._pieces.append(memoryview(data)[start:end]),
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        ).write(raw)

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _end_part(self) -> None:
        name = parse_options_header(self._disposition)[1].get(b"name", b"").decode(errors="replace")
        self.form.setdefault(name, []).append(b"".join(self._pieces))
        self._disposition = b""
        self._pieces.clear()

    def _end(self) -> None:
        self.is_whole = True


def read_form(raw: bytes, content_type: str) -> Form:
    """Each name's values, in order."""
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidRequest(
            "The body must be multipart/form-data with the audio in 'file', as in: curl -F file=@a.mp3"
        )
    # Counted first, since the parser also takes its time over each one that turns out to be no boundary.
    if raw.count(b"\r\n--" + options[b"boundary"]) > limits.FORM_FIELDS:
        raise InvalidRequest(f"The form has more than {limits.FORM_FIELDS} fields.")
    reader = _Reader()
    try:
        reader.read(raw, options[b"boundary"])
    except FormParserError as error:
        raise InvalidRequest(f"The body is not a valid multipart form: {str(error)[:200]}.") from None
    if not reader.is_whole:
        raise InvalidRequest("The multipart form is cut short: it lacks its closing boundary.")
    return reader.form
