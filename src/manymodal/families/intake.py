"""Fits a chat's media and documents to the kinds that a model takes.

What it cannot take is refused in the newest user turn. Elsewhere it becomes a note, because a client replays its
history with every turn, and a refusal would end the conversation for good.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.notices import Notice
from manymodal.core.request import (
    AudioPart,
    Chat,
    DocumentPart,
    ImagePart,
    MediaPart,
    Part,
    Role,
    newest_user_turn,
    unseen_note,
)
from manymodal.media.documents import read_document
from manymodal.media.documents_pdf import Page
from manymodal.media.loader import MediaLoader
from manymodal.media.time_limit import check_time

_GGUF_PICTURES = " Among GGUF models only Qwen2-VL sees, and it needs its projector (mmproj) file beside it."

Fitted = Iterator[Part | Notice]


def parts_to_read(chat: Chat, input_kinds: Collection[str]) -> list[MediaPart | DocumentPart]:
    """Only these count towards the limit, since the others cost no more than a note."""
    kinds = {*input_kinds, DocumentPart.kind}
    parts = [part for m in chat.messages for part in m.parts if not isinstance(part, str) and part.kind in kinds]
    if len(parts) > limits.MEDIA_PARTS:
        reason = f"The messages hold {len(parts)} media parts; the limit is {limits.MEDIA_PARTS}."
        raise InvalidRequest(reason, "messages")
    return parts


def _unseen(what: str, where: str) -> Fitted:
    yield from (unseen_note(what), Notice("unseen", where))


def _pages(pages: Sequence[Page], part: DocumentPart, *, is_newest: bool) -> Fitted:
    for number, page in enumerate(pages, 1):
        if len(pages) > 1:
            yield "\n\n" * (number > 1) + f"[Page {number}]\n"
        if page.picture:
            yield ImagePart(page.picture, part.where, part.sizing)
        elif page.has_graphics and not page.text and is_newest:
            raise Unsupported(
                f"{part.where}: page {number} of the PDF is a scan or a picture, with no text, and this model cannot "
                "see pages. Run OCR on it first, or use a model that takes images.",
                part.where,
            )
        elif page.has_graphics:
            yield from _unseen("the pictures on this page" if page.text else "a scanned page", part.where)
        yield page.text


@dataclass
class _Allowance:
    """Counts what documents turn into as it comes, since a small file can hold a great deal."""

    characters: int = 0
    media: int = 0

    def spend(self, part: Part, where: str) -> None:
        if isinstance(part, str):
            self.characters += len(part)
        else:
            self.media += 1
        if self.characters > limits.PROMPT_CHARACTERS:
            raise InvalidRequest(f"{where}: the documents hold over {limits.PROMPT_CHARACTERS:,} characters.", where)
        if self.media > limits.MEDIA_PARTS:
            raise InvalidRequest(f"{where}: there are over {limits.MEDIA_PARTS} pages and media parts in all.", where)


@dataclass(frozen=True)
class Intake:
    input_kinds: tuple[str, ...]
    request_fields: Collection[str]
    media: MediaLoader
    is_gguf: bool
    takes_pages: bool  # if it takes pictures at all

    def admit(self, chat: Chat) -> Chat:
        if not all(isinstance(part, str) for message in chat.messages for part in message.parts):
            parts_to_read(chat, self.input_kinds)  # refuses too many before any is read
            chat = self._fitted(chat)
        asked = dict(chat.family_fields)
        for part in chat.media:
            if not isinstance(part, AudioPart):
                asked |= {name: 1 for name in ("min_pixels", "max_pixels") if getattr(part.sizing, name)}
        for name in sorted(asked.keys() - set(self.request_fields)):
            raise Unsupported(f"This model cannot honour '{name}'.", name)
        return chat

    def _fitted(self, chat: Chat) -> Chat:
        newest = newest_user_turn([message.role for message in chat.messages])
        messages, notices, allowance = [], list(chat.notices), _Allowance()
        for index, message in enumerate(chat.messages):
            parts: list[Part] = []
            for part in message.parts:
                if isinstance(part, str):
                    parts.append(part)
                    continue
                for fitted in self._fit(part, message.role, is_newest=index in newest):
                    if isinstance(fitted, Notice):
                        notices.append(fitted)
                    else:
                        allowance.spend(fitted, part.where)
                        parts.append(fitted)
            messages.append(replace(message, parts=tuple(parts)))
        return replace(chat, messages=tuple(messages), notices=tuple(notices))

    def _fit(self, part: MediaPart | DocumentPart, role: Role, *, is_newest: bool) -> Fitted:
        if isinstance(part, DocumentPart):
            yield from self._document(part, role, is_newest=is_newest)
        elif part.kind in self.input_kinds:
            yield part
        elif is_newest:
            kinds = " and ".join(self.input_kinds)
            hint = _GGUF_PICTURES if self.is_gguf and part.kind != "audio" else ""
            raise Unsupported(f"{part.where} is {part.kind}, but this model takes only {kinds}.{hint}", part.where)
        else:
            yield from _unseen(part.noun, part.where)

    def _document(self, part: DocumentPart, role: Role, *, is_newest: bool) -> Fitted:
        # Chat formats have a place for pictures only in these turns.
        sees = "image" in self.input_kinds and self.takes_pages and role in ("user", "tool")
        try:
            content = read_document(self.media.fetch(part.url, part.where), part.url, part.where, with_pictures=sees)
        except InvalidRequest:
            if is_newest:
                raise
            check_time(part.where)
            yield from _unseen("a file that could not be read", part.where)
            return
        if isinstance(content, str):
            yield content
        else:
            yield from _pages(content, part, is_newest=is_newest)
