"""A chat message's content parts, in the spellings of OpenAI's two APIs, vLLM and Qwen."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest
from manymodal.core.request import AudioPart, DocumentPart, ImagePart, Sizing, VideoPart
from manymodal.dialects.body import Fields
from manymodal.dialects.history import Piece, Unseen, passage, uploaded

MAX_FRAMES = 768

_NOT_HONOURED = (
    "nframes",
    "min_frames",
    "max_frames",
    "video_start",
    "video_end",
    "total_pixels",
    "resized_height",
    "resized_width",
)
# The fields that may hold each type's content.
_CARRIERS = {
    "text": ("text",),
    "input_text": ("text",),
    "output_text": ("text",),
    "input_image": ("image_url",),
    "computer_screenshot": ("image_url",),
    "refusal": ("refusal",),
    "image_url": ("image_url",),
    "image": ("image", "image_url"),
    "video_url": ("video_url",),
    "video": ("video", "video_url"),
    "input_audio": ("input_audio", "audio_url"),
    "audio_url": ("audio_url",),
    "audio": ("audio", "audio_url"),
}
_FILES = ("file", "input_file")
_THOUGHTS = ("thinking", "reasoning", "reasoning_text", "summary_text", "redacted_thinking")


class PixelBounds(Fields):
    min_pixels: PositiveInt | None = Field(default=None, le=2**31)
    max_pixels: PositiveInt | None = Field(default=None, le=2**31)

    def over(self, outer: "PixelBounds") -> "PixelBounds":
        return PixelBounds(
            min_pixels=self.min_pixels or outer.min_pixels, max_pixels=self.max_pixels or outer.max_pixels
        )


class _Options(PixelBounds):
    """Clients put these beside the URL or beside the type."""

    detail: Literal["auto", "low", "high", "original"] | None = None
    fps: float | None = Field(None, gt=0, le=1000)

    @model_validator(mode="before")
    @classmethod
    def _refuse_qwens_other_options(cls, data: Any) -> Any:
        for name in _NOT_HONOURED if isinstance(data, dict) else ():
            if data.get(name) is not None:
                raise ValueError(f"'{name}' is not supported; min_pixels, max_pixels, detail and fps are")
        return data


class _Source(_Options):
    url: str | None = None
    frames: list[str] | None = Field(None, min_length=1, max_length=MAX_FRAMES)


def _as_source(value: Any) -> Any:
    if isinstance(value, list):
        return {"frames": [frame.get("url") if isinstance(frame, dict) else frame for frame in value]}
    return {"url": value} if isinstance(value, str) else value


def as_url(data: str, media_type: str = "") -> str:
    """A field for base64 may hold it bare, or hold a URL."""
    return data if data[:8].lower().startswith(("data:", "http://", "https://")) else f"data:{media_type};base64,{data}"


def file_part(url: str, where: str, sizing: Sizing) -> Piece:
    """Clients attach pictures and clips as files too."""
    head = url[:16].lower()
    if head.startswith("data:image/") and not head.startswith("data:image/svg"):
        return ImagePart(url, where, sizing)
    if head.startswith("data:audio/"):
        return AudioPart(url, where)
    return VideoPart(url, where, sizing) if head.startswith("data:video/") else DocumentPart(url, where, sizing)


class _InputAudio(Fields):
    data: str  # its format is read from the bytes

    @property
    def url(self) -> str:
        return as_url(self.data)


class _File(Fields):
    """Chat nests these fields, and Responses puts them beside the type."""

    filename: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    file_id: str | None = None

    def document(self, where: str, sizing: Sizing) -> list[Piece]:
        is_pdf = (self.filename or "").lower().endswith(".pdf")
        url = self.file_url if self.file_data is None else as_url(self.file_data, "application/pdf" * is_pdf)
        if url is None and not self.file_id:
            raise InvalidRequest(f"{where} is a file, and needs 'file_data' or 'file_url'.", where)
        return passage(uploaded(where) if url is None else file_part(url, where, sizing), heading=self.filename)


def _as_text(value: Any) -> Any:
    """Mistral and OpenAI give a thought as a list of text parts."""
    if not isinstance(value, list):
        return value if isinstance(value, str) else None
    texts = (part.get("text") if isinstance(part, dict) else part for part in value)
    return "\n\n".join(text for text in texts if isinstance(text, str))


Source = Annotated[_Source | None, BeforeValidator(_as_source)]
Thought = Annotated[str | None, BeforeValidator(_as_text)]


class ContentPart(_Options, _File):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Source = None
    image: Source = None
    video_url: Source = None
    video: Source = None
    audio_url: Source = None
    audio: Source = None
    input_audio: _InputAudio | None = None
    file: _File | None = None
    thinking: Thought = None
    reasoning: Thought = None
    summary: Thought = None

    @property
    def is_thought(self) -> bool:
        return self.type in _THOUGHTS

    def thought(self, where: str) -> str | Unseen:
        text = self.thinking or self.reasoning or self.text or self.summary
        return text or (Unseen("encrypted reasoning", where) if self.type == "redacted_thinking" else "")

    def translate(self, where: str, request_bounds: PixelBounds) -> list[Piece]:
        if self.type in _FILES:
            return (self.file or self).document(where, self._sizing(self, request_bounds))
        if self.is_thought:
            return passage(self.thought(where))
        if self.type not in _CARRIERS:
            refusal = f"{where} has type '{self.type[:40]}'. The types are {', '.join([*_CARRIERS, *_FILES])}."
            return [Unseen(f"a part of type {self.type[:40]}", where, refusal)]
        value = next((x for name in _CARRIERS[self.type] if (x := getattr(self, name)) is not None), None)
        if value is None and self.file_id:
            return [uploaded(where)]
        if value is None:
            raise InvalidRequest(f"{where} has type '{self.type}' but no '{_CARRIERS[self.type][0]}' field.", where)
        if isinstance(value, str):
            return [value]
        is_video = self.type.startswith("video")
        if value.url is None and not (is_video and value.frames):
            raise InvalidRequest(f"{where} must give one URL, as a string or under 'url'.", where)
        if "audio" in self.type:
            return [AudioPart(value.url, where)]
        sizing = self._sizing(value, request_bounds)
        if is_video:
            return [VideoPart(tuple(value.frames) if value.frames else value.url, where, sizing, value.fps or self.fps)]
        is_pdf = value.url[:20].lower() == "data:application/pdf"  # as LiteLLM sends one
        return passage(DocumentPart(value.url, where, sizing)) if is_pdf else [ImagePart(value.url, where, sizing)]

    def _sizing(self, inner: _Options, request_bounds: PixelBounds) -> Sizing:
        bounds = inner.over(self).over(request_bounds)
        return Sizing((inner.detail or self.detail) == "low", bounds.min_pixels, bounds.max_pixels)


def translate_parts(
    parts: Sequence[ContentPart], where: str, bounds: PixelBounds, thoughts: list[str | Unseen] | None = None
) -> list[Piece]:
    """An assistant's thoughts go to `thoughts`, if that is given."""
    pieces: list[Piece] = []
    for index, part in enumerate(parts):
        if thoughts is not None and part.is_thought:
            thoughts.append(part.thought(f"{where}[{index}]"))
        else:
            pieces += part.translate(f"{where}[{index}]", bounds)
    return pieces


def as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of parts")
    if isinstance(content, list) and len(content) > limits.PARTS:
        raise ValueError(f"There are {len(content)} parts; the limit is {limits.PARTS}")
    parts = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
