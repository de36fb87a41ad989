"""Widens a prompt's media placeholders to the tokens that each picture or clip takes."""

from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from manymodal.core.errors import ContextLengthExceeded, InvalidRequest
from manymodal.core.prompt import MediaSpan, Prompt
from manymodal.core.request import Chat

NO_PLACE = "The model's chat format has no place for media in one of these turns."


class Piece(NamedTuple):
    """What one run of an encoder takes, and how many tokens it makes."""

    length: int
    payload: Any


class Filling(NamedTuple):
    """What goes in one placeholder."""

    key: bytes
    pieces: Sequence[Piece]
    picture_size: tuple[int, int] | None = None  # if a reply's boxes can refer to it; the last one counts


def fill_placeholders(
    chat: Chat,
    token_ids: Sequence[int],
    placeholder_ids: Container[int],
    fillings: Iterable[Filling],
    context_length: int,
) -> Prompt:
    """Pass a lazy iterable: once the context is exceeded, no more media are fetched or decoded."""
    ids: list[int] = []
    spans, picture_size, remaining = [], None, iter(fillings)
    for token in token_ids:
        if token not in placeholder_ids:
            ids.append(token)
            continue
        if (filling := next(remaining, None)) is None:
            raise InvalidRequest("The prompt has more media placeholders than the messages have media.", "messages")
        picture_size = filling.picture_size or picture_size
        for index, (length, payload) in enumerate(filling.pieces):
            spans.append(MediaSpan(len(ids), length, filling.key + index.to_bytes(2), payload))
            ids += [token] * length
        if len(ids) > context_length:
            raise ContextLengthExceeded(context_length, len(ids), "messages", exact=False)
    if next(remaining, None) is not None:
        raise InvalidRequest(NO_PLACE, "messages")
    return Prompt(ids, spans, opens_reply=chat.ending == "reply", picture_size=picture_size)
