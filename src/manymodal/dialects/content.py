"""A chat message's content parts, in the spellings of OpenAI's two APIs, vLLM and Qwen."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.request import AudioPart, Chat, ImagePart, Part, Sizing, VideoPart
from manymodal.dialects.body import Fields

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
    "refusal": ("refusal",),
    "image_url": ("image_url",),
    "image": ("image", "image_url"),
    "video_url": ("video_url",),
    "video": ("video", "video_url"),
    "input_audio": ("input_audio",),
    "audio_url": ("audio_url",),
    "audio": ("audio", "audio_url"),
}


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


class _InputAudio(Fields):
    data: str  # its format is read from the bytes

    @property
    def url(self) -> str:
        return self.data if self.data.startswith(("data:", "http://", "https://")) else f"data:;base64,{self.data}"


Source = Annotated[_Source | None, BeforeValidator(_as_source)]


class ContentPart(_Options):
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

    def translate(self, where: str, request_bounds: PixelBounds) -> Part:
        if self.type not in _CARRIERS:
            raise Unsupported(f"{where} has type '{self.type[:40]}'. The types are {', '.join(_CARRIERS)}.", where)
        value = next((x for name in _CARRIERS[self.type] if (x := getattr(self, name)) is not None), None)
        if value is None:
            raise InvalidRequest(f"{where} has type '{self.type}' but no '{_CARRIERS[self.type][0]}' field.", where)
        if isinstance(value, str):
            return value
        is_video = self.type.startswith("video")
        if value.url is None and not (is_video and value.frames):
            raise InvalidRequest(f"{where} must give one URL, as a string or under 'url'.", where)
        if "audio" in self.type:
            return AudioPart(value.url, where)
        bounds = value.over(self).over(request_bounds)
        sizing = Sizing((value.detail or self.detail) == "low", bounds.min_pixels, bounds.max_pixels)
        if is_video:
            return VideoPart(tuple(value.frames) if value.frames else value.url, where, sizing, value.fps or self.fps)
        return ImagePart(value.url, where, sizing)


def check_media_count(chat: Chat) -> None:
    if (count := len(chat.media)) > limits.MEDIA_PARTS:
        raise InvalidRequest(f"The messages hold {count} media parts; the limit is {limits.MEDIA_PARTS}.", "messages")


def as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of parts")
    if isinstance(content, list) and len(content) > limits.PARTS:
        raise ValueError(f"There are {len(content)} parts; the limit is {limits.PARTS}")
    parts = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
