"""What the server needs of a reply in any dialect."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from manymodal.core.errors import ApiError
from manymodal.core.events import Event, PromptReport, RankedToken, TokenLogprob
from manymodal.core.notices import Notice

Json = dict[str, Any]
E = TypeVar("E")


class Frame(NamedTuple):
    """One server-sent event. A string is sent as it is."""

    data: Json | str
    name: str | None = None


def error_body(error: ApiError) -> Json:
    return {"error": {"message": error.message, "type": error.type, "param": error.param, "code": error.code}}


def token_label(piece: bytes) -> str:
    """A token that is part of a character is spelled as OpenAI spells it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def scored_token(piece: bytes, logprob: float | None) -> Json:
    return {"token": token_label(piece), "logprob": logprob, "bytes": list(piece)}


def logprob_entry(token: TokenLogprob) -> Json:
    return scored_token(token.piece, token.logprob) | {"top_logprobs": [scored_token(*other) for other in token.top]}


def _ranked_tokens(tokens: Sequence[RankedToken]) -> Json:
    return {
        str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": token_label(piece)}
        for token_id, piece, logprob, rank in tokens
    }


def prompt_fields(report: PromptReport) -> Json:
    """In vLLM's shapes."""
    fields: Json = {} if report.token_ids is None else {"prompt_token_ids": list(report.token_ids)}
    if report.logprobs is not None:
        fields["prompt_logprobs"] = [None, *map(_ranked_tokens, report.logprobs)]
    return fields


class ReplyTo(ABC, Generic[E]):
    """A stream is `opening`, `frames` for each event, then `closing`. Otherwise `collect` each, and take `whole`."""

    def opening(self) -> list[Frame]:
        return []

    @abstractmethod
    def frames(self, choice: int, event: E) -> list[Frame]: ...

    def closing(self) -> list[Frame]:
        return []

    def keep_alive(self) -> Frame | None:
        """For clients that take no notice of a comment."""
        return None

    def failure(self, error: ApiError) -> Frame:
        return Frame(error_body(error))

    def collect(self, choice: int, event: E) -> None:
        self.frames(choice, event)

    @abstractmethod
    def whole(self) -> Json: ...

    def notices(self) -> list[Notice]:
        """Those that only generation brings to light, in time for a whole reply's headers."""
        return []

    def plain_text(self) -> str | None:
        """What to send instead of `whole`, in a format that is not JSON."""
        return None


Reply = ReplyTo[Event]
