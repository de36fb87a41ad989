"""The form of POST /v1/audio/transcriptions and /v1/audio/translations."""

from contextlib import suppress
from typing import Literal, Self

from pydantic import Field, TypeAdapter, ValidationError

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.speech import SpeechRequest, SpeechTask
from manymodal.dialects.body import Body, refusal
from manymodal.dialects.form import Form

_LISTS = ("timestamp_granularities", "include", "keywords", "languages")
_JSON_OBJECT = TypeAdapter(dict[str, object])
_UNSUPPORTED = {
    "known_speaker_names": "Whisper cannot tell speakers apart",
    "known_speaker_references": "Whisper cannot tell speakers apart",
    "to_language": "Whisper translates only into English",
}


class SpeechBody(Body):
    file: bytes = Field(repr=False)
    language: str | None = None
    languages: list[str] = []
    prompt: str = ""
    keywords: list[str] = []
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    timestamp_granularities: list[Literal["segment", "word"]] = []
    include: list[Literal["logprobs"]] = []
    chunking_strategy: Literal["auto", "server_vad"] = "auto"  # a hint: long audio is always cut at its pauses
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
            if name == "chunking_strategy":
                if key in (name, f"{name}[type]"):  # the other keys tune a detector that we do not have
                    fields[name] = _strategy(_text(name, values[-1]))
            elif name in _LISTS:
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
        if sum(map(len, body.keywords)) > limits.FORM_TEXT_BYTES:
            raise InvalidRequest(f"The keywords have over {limits.FORM_TEXT_BYTES:,} characters in all.", "keywords")
        if "word" in body.timestamp_granularities and body.response_format != "verbose_json":
            reason = "timestamp_granularities=word needs response_format=verbose_json."
            raise InvalidRequest(reason, "timestamp_granularities")
        if body.include and body.response_format != "json":
            raise InvalidRequest("include=logprobs needs response_format=json.", "include")
        if body.stream and body.response_format not in ("json", "text"):
            raise Unsupported("A stream carries only text, so response_format must be json or text.", "stream")
        return body

    def translate(self, task: SpeechTask) -> SpeechRequest:
        time_words = "word" in self.timestamp_granularities
        return SpeechRequest(
            self.file, task, self.language, self.prompt, self.temperature, time_words, self.keywords, self.languages
        )


def _strategy(text: str) -> object:
    """Some clients send the whole object as JSON."""
    with suppress(ValueError):
        return _JSON_OBJECT.validate_json(text).get("type")
    return text


def _text(name: str, value: bytes) -> str:
    if len(value) > limits.FORM_TEXT_BYTES:
        raise InvalidRequest(f"'{name}' is longer than {limits.FORM_TEXT_BYTES:,} bytes.", name)
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise InvalidRequest(f"'{name}' is not UTF-8 text.", name) from None
