"""The form of POST /v1/audio/transcriptions and /v1/audio/translations."""

from typing import Literal, Self

from pydantic import Field, ValidationError

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.speech import SpeechRequest, SpeechTask
from manymodal.dialects.body import Body, refusal
from manymodal.dialects.form import Form

_LISTS = ("timestamp_granularities", "include")
_UNSUPPORTED = {
    "keywords": "Put the words in 'prompt'",
    "languages": "Send one 'language', or none to have it detected",
    "known_speaker_names": "Whisper cannot tell speakers apart",
    "known_speaker_references": "Whisper cannot tell speakers apart",
    "to_language": "Whisper translates only into English",
}


class SpeechBody(Body):
    file: bytes = Field(repr=False)
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    timestamp_granularities: list[Literal["segment", "word"]] = []
    include: list[Literal["logprobs"]] = []
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False

    @classmethod
    def from_form(cls, form: Form) -> Self:
        """An empty field counts as absent, as a browser's form sends those."""
        fields: dict[str, object] = {}
        for key, sent in form.items():
            name, values = key.partition("[")[0], [value for value in sent if value or key == "file"]
            if not values or name not in (*cls.model_fields, *_UNSUPPORTED):
                continue
            if name in _UNSUPPORTED:
                raise Unsupported(f"'{name}' is not supported. {_UNSUPPORTED[name]}.", name)
            if name == "chunking_strategy" and values != [b"auto"]:
                raise Unsupported("chunking_strategy can only be 'auto': long audio is cut at its pauses.", name)
            if name in _LISTS:
                earlier = fields.get(name)
                fields[name] = [*(earlier if isinstance(earlier, list) else ()), *(_text(name, v) for v in values)]
            elif len(values) > 1 or name in fields:
                raise InvalidRequest(f"'{name}' is in the form more than once.", name)
            else:
                fields[name] = values[0] if name == "file" else _text(name, values[0])
        return cls.checked(fields)

    @classmethod
    def checked(cls, fields: dict[str, object]) -> Self:
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            raise refusal(error) from None
        if not body.file:
            raise InvalidRequest("file: the upload is empty.", "file")
        if body.timestamp_granularities and body.response_format != "verbose_json":
            reason = "timestamp_granularities needs response_format=verbose_json."
            raise InvalidRequest(reason, "timestamp_granularities")
        if body.include and body.response_format != "json":
            raise InvalidRequest("include=logprobs needs response_format=json.", "include")
        if body.stream and body.response_format not in ("json", "text"):
            raise Unsupported("A stream carries only text, so response_format must be json or text.", "stream")
        return body

    def translate(self, task: SpeechTask) -> SpeechRequest:
        time_words = "word" in self.timestamp_granularities
        return SpeechRequest(self.file, task, self.language, self.prompt, self.temperature, time_words)


def _text(name: str, value: bytes) -> str:
    if len(value) > limits.FORM_TEXT_BYTES:
        raise InvalidRequest(f"'{name}' is longer than {limits.FORM_TEXT_BYTES:,} bytes.", name)
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise InvalidRequest(f"'{name}' is not UTF-8 text.", name) from None
