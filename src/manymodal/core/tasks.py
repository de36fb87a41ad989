"""The jobs that a model can be asked to do."""

from collections.abc import Sequence
from typing import Literal

from manymodal.core.errors import InvalidRequest

Job = Literal["chat", "transcription", "translation", "embedding"]

_WORDING: dict[Job, tuple[str, str]] = {
    "chat": ("generate text", "a chat model"),
    "transcription": ("transcribe speech", "a speech model"),
    "translation": ("translate speech", "a speech model"),
    "embedding": ("make embeddings", "an embedding model"),
}


class WrongModel(InvalidRequest):
    code = "model_not_supported"

    def __init__(self, name: str, jobs: Sequence[Job], wanted: Job, able: Sequence[str] | None = None) -> None:
        """`able` are the models that could do the job, where there is a catalog of them."""
        is_untaught = wanted == "translation" and "transcription" in jobs
        kind = "a speech model that was trained only to transcribe" if is_untaught else _WORDING[jobs[0]][1]
        advice = "" if able is None else f" These can: {', '.join(able)}." if able else " No model served here can."
        super().__init__(f"'{name}' is {kind}, so it cannot {_WORDING[wanted][0]}.{advice}", "model")
        self.jobs = jobs
