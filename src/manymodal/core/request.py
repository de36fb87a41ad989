"""What a client asks for, in no dialect's spelling."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from manymodal.core.notices import Notice
from manymodal.core.options import Options
from manymodal.core.tasks import Preparation, Task

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Sizing:
    low_detail: bool = False
    min_pixels: int | None = None
    max_pixels: int | None = None


@dataclass(frozen=True)
class ImagePart:
    kind: ClassVar[str] = "image"
    noun: ClassVar[str] = "an image"
    url: str = field(repr=False)
    where: str  # its place in the request, for error messages
    sizing: Sizing = Sizing()


@dataclass(frozen=True)
class VideoPart:
    kind: ClassVar[str] = "video"
    noun: ClassVar[str] = "a video"
    source: str | tuple[str, ...] = field(repr=False)  # the URL of a file, or of each frame
    where: str
    sizing: Sizing = Sizing()
    fps: float | None = None


@dataclass(frozen=True)
class AudioPart:
    kind: ClassVar[str] = "audio"
    noun: ClassVar[str] = "a recording"
    url: str = field(repr=False)
    where: str


@dataclass(frozen=True)
class DocumentPart:
    """A PDF or a text file. It has become text and pictures by the time that a family builds its prompt."""

    kind: ClassVar[str] = "document"
    url: str = field(repr=False)
    where: str
    sizing: Sizing = Sizing()  # for the pictures of its pages


MediaPart = ImagePart | VideoPart | AudioPart
Part = str | MediaPart | DocumentPart


def unseen_note(what: str) -> str:
    """What a model reads in the place of something that it cannot be shown."""
    return f"[Not shown to you: {what}]\n"


def newest_user_turn(roles: Sequence[Role]) -> set[int]:
    """The last user message, and the user and system messages that have come since the reply before it."""
    last = max((index for index, role in enumerate(roles) if role == "user"), default=0)
    replied = max((index for index, role in enumerate(roles[:last]) if role in ("assistant", "tool")), default=0)
    return {index for index in range(replied, len(roles)) if roles[index] in ("user", "system")}


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[Part, ...]
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def media(self) -> list[MediaPart]:
        return [part for part in self.parts if not isinstance(part, str | DocumentPart)]


def tool_name(tool: Mapping[str, Any]) -> str:
    """Qwen's plugins have a second name, which is the one that the model writes."""
    return tool["function"].get("name_for_model") or tool["function"]["name"]


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    only: tuple[str, ...] = ()  # the tools that may be called, if not all
    parallel: bool = True


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...] = ()  # in the shape that chat templates print, which is OpenAI's
    # After the last message: open an assistant turn, go on with that message, or add nothing.
    ending: Literal["reply", "continue", "none"] = "reply"
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    family_fields: Mapping[str, Any] = field(default_factory=dict)  # those that only some families take
    tools_param: str = "tools"  # the field that the tools came in, for error messages
    tool_choice: ToolChoice = ToolChoice()
    truncate: bool = False  # whether the oldest turns may be dropped to fit the context
    notices: tuple[Notice, ...] = ()

    @property
    def involves_tools(self) -> bool:
        return bool(self.tools) or any(message.tool_calls or message.role == "tool" for message in self.messages)

    @property
    def media(self) -> list[MediaPart]:
        return [part for message in self.messages for part in message.media]

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.media if isinstance(part, ImagePart)]

    def texts(self) -> Iterator[str]:
        yield from map(str, (*self.tools, *self.template_variables.values()))
        for message in self.messages:
            yield from (message.text, message.name or "", *(call.name + call.arguments for call in message.tool_calls))


@dataclass(frozen=True)
class RawPrompt:
    """Text or token ids that go to the model with no chat template."""

    content: str | Sequence[int]
    add_special_tokens: bool = True
    echo: bool = False

    def texts(self) -> Iterator[str]:
        if isinstance(self.content, str):
            yield self.content


@dataclass(frozen=True)
class Request:
    input: Chat | RawPrompt
    options: Options = field(default_factory=Options)

    @property
    def task(self) -> Task:
        return "chat"

    @property
    def choices(self) -> int:
        return self.options.n

    @property
    def urls(self) -> list[tuple[str, str]]:
        """Every URL of a picture, clip, frame or document, data URLs too, with its place in the request."""
        messages = self.input.messages if isinstance(self.input, Chat) else ()
        found: list[tuple[str, str]] = []
        for part in (part for message in messages for part in message.parts if not isinstance(part, str)):
            source = part.source if isinstance(part, VideoPart) else part.url
            found += [(url, part.where) for url in ([source] if isinstance(source, str) else source)]
        return found

    @property
    def preparation(self) -> Preparation:
        chat = self.input if isinstance(self.input, Chat) else None
        if self.urls:
            return "media"
        return "grammar" if self.options.output_format or (chat and chat.tools) else "text"

    @property
    def input_param(self) -> str:
        return "messages" if isinstance(self.input, Chat) else "prompt"
