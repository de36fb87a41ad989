"""A request to score documents against queries, and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from manymodal.core.events import Usage
from manymodal.core.options import Truncation
from manymodal.core.tasks import Preparation


@dataclass(frozen=True)
class ScoreRequest:
    queries: Sequence[str]  # one for all the documents, or one for each
    documents: Sequence[str]
    task: Literal["rerank", "score"]
    fields: tuple[str, str]  # what the client called those two
    truncation: Truncation | None = None  # of a pair
    side: Literal["left", "right"] = "right"  # the end of a text that any cut takes off
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    instruction: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    activation: Literal["own", "none", "sigmoid"] = "own"
    choices = 1
    preparation: ClassVar[Preparation] = "text"

    @property
    def query_places(self) -> list[str]:
        name, count = self.fields[0], len(self.queries)
        return [name] if count == 1 else [f"{name}[{index}]" for index in range(count)]

    @property
    def document_places(self) -> list[str]:
        return [f"{self.fields[1]}[{index}]" for index in range(len(self.documents))]

    def options_for_rerankers(self) -> list[str]:
        """The fields that are set, of those that only a reranker honours."""
        given = {
            "instruction": self.instruction,
            "chat_template_kwargs": self.template_variables,
            "normalize": self.activation == "sigmoid",
        }
        return [name for name, value in given.items() if value]


@dataclass(frozen=True)
class Scored:
    scores: Sequence[float]  # in the documents' order
    usage: Usage
