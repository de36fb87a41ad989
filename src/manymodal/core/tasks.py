"""The tasks that a model can be asked to do."""

from collections.abc import Sequence
from typing import Literal, Protocol

from manymodal.core.errors import InvalidRequest

Task = Literal["chat", "transcription", "translation", "embedding", "rerank", "score"]

_WORDING: dict[Task, tuple[str, str]] = {
    "chat": ("generate text", "a chat model"),
    "transcription": ("transcribe speech", "a speech model"),
    "translation": ("translate speech", "a speech model"),
    "embedding": ("make embeddings", "an embedding model"),
    "rerank": ("rerank documents", "a reranker"),
    "score": ("score pairs of texts", "a reranker"),
}

# What takes the time while a request is made ready for an engine.
Preparation = Literal["text", "grammar", "media"]


class TaskRequest(Protocol):
    """All that the way to a family needs to know of a request."""

    @property
    def task(self) -> Task: ...

    @property
    def choices(self) -> int: ...

    @property
    def preparation(self) -> Preparation: ...


class WrongModel(InvalidRequest):
    code = "model_not_supported"

    def __init__(self, name: str, tasks: Sequence[Task], wanted: Task, able: Sequence[str] | None = None) -> None:
        """`able` are the models that could do the task, where there is a catalog of them."""
        is_untaught = wanted == "translation" and "transcription" in tasks
        kind = "a speech model that was trained only to transcribe" if is_untaught else _WORDING[tasks[0]][1]
        advice = "" if able is None else f" These can: {', '.join(able)}." if able else " No model served here can."
        super().__init__(f"'{name}' is {kind}, so it cannot {_WORDING[wanted][0]}.{advice}", "model")
        self.tasks = tasks
