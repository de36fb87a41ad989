"""A request for embeddings, on its way to an engine and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from manymodal.core.engine import Output
from manymodal.core.events import Usage
from manymodal.core.options import Truncation
from manymodal.core.prompt import Prompt
from manymodal.core.tasks import Preparation, Task


@dataclass(frozen=True)
class EmbeddingRequest:
    inputs: Sequence[str | Sequence[int]]  # all texts, or all token ids
    dimensions: int | None = None
    truncation: Truncation | None = None
    add_special_tokens: bool = True  # if not, token ids need not have them either
    normalize: bool | None = None  # None follows the checkpoint
    as_decimals: bool = False  # the vectors are to be written out, which takes four times the room
    task: ClassVar[Task] = "embedding"
    choices = 1
    preparation: ClassVar[Preparation] = "text"


@dataclass(frozen=True, kw_only=True)
class EmbeddingPrompt(Prompt):
    """The token ids are those of all the inputs, end to end."""

    lengths: Sequence[int]
    unpooled: int = 0  # tokens at the start of each input that the pooling leaves out
    dimensions: int | None = None
    normalize: bool = False  # even if the checkpoint does not
    queries: int = 0  # so many come first, if the rest are to be scored against them by cosine
    type_ids: Sequence[int] = ()  # a reranker's, which tell each pair's document from its query
    activation: str = "Identity"  # of a reranker's scores


class TypedIds(list[int]):
    """An input's token ids, with BERT's token type for each."""

    def __init__(self, ids: Sequence[int], type_ids: Sequence[int]) -> None:
        super().__init__(ids)
        self.type_ids = type_ids


def type_ids_of(ids: Sequence[int]) -> Sequence[int]:
    return ids.type_ids if isinstance(ids, TypedIds) else [0] * len(ids)


@dataclass(frozen=True, kw_only=True)
class EmbeddingOutput(Output):
    vectors: NDArray[np.float32]


@dataclass(frozen=True)
class Embedded:
    vectors: NDArray[np.float32]  # a row for each input
    usage: Usage
