"""A request's input once a family has turned it into tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from manymodal.core.notices import Notice

Position = tuple[int, int, int]  # time, row and column, which are equal for text


@dataclass(frozen=True)
class MediaSpan:
    """Tokens whose embeddings come from an encoder, which is given `payload`."""

    start: int
    length: int
    key: bytes  # a hash of the content and of how it was processed: equal keys mean equal embeddings
    payload: Any = field(repr=False, compare=False)
    bidirectional: bool = False  # its tokens see each other, so no step may end inside it

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class MediaInput:
    """One picture, video or clip, as tensors under the names that the model's own code has for them."""

    kind: str
    span: MediaSpan
    tensors: Mapping[str, Any]
    concatenated: tuple[str, ...] = ()  # those that a batch joins along their first axis, rather than stacking


@dataclass(frozen=True)
class Echo:
    """The prompt as the reply repeats it, with each token's offset in that text."""

    text: str
    offsets: Sequence[int]


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    media: Sequence[MediaSpan] = ()
    echo: Echo | None = None
    opens_reply: bool = False  # the output starts a text of its own, rather than continuing one
    positions: Sequence[Position] = ()  # by default each token's index; later tokens count on from the last
    ntk_alpha: float = 1.0  # stretches the rotary frequencies for this request alone
    picture_size: tuple[int, int] | None = None  # of the image that the reply's boxes refer to, as it was sent
    dropped_turns: int = 0  # messages that the family's own rules left out
    notices: tuple[Notice, ...] = ()
    end_ids: frozenset[int] = frozenset()  # end a reply to this kind of prompt, besides the model's usual ones
