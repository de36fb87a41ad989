"""The contract of a family whose job is not chat."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any, Generic, TypeVar

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.embedding import Embedded, EmbeddingRequest
from manymodal.core.engine import Engine
from manymodal.core.speech import Heard, SpeechRequest
from manymodal.families.chat import Description, Family, FamilyOptions
from manymodal.tokenizing.tokenizer import Tokenizer

SpecialistRequest = SpeechRequest | EmbeddingRequest
SpecialistEvent = Heard | Embedded

R = TypeVar("R", bound=SpecialistRequest)
Inputs = TypeVar("Inputs")


class Specialist(ABC, Generic[R, Inputs]):
    """As with `Family`, nothing that varies by request is stored on it."""

    config: Any
    template = None
    chats_about_text = False

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        self.checkpoint = checkpoint
        self.context_length, self.input_kinds, self.jobs = self.describe(checkpoint, options.max_model_len)
        self.tokenizer = Tokenizer.load(checkpoint)
        self.vocabulary: int = checkpoint.config.get("vocab_size") or len(self.tokenizer.pretrained)

    @classmethod
    @abstractmethod
    def describe(cls, checkpoint: Checkpoint, max_model_len: int | None) -> Description:
        """Without reading the tokenizer."""

    @abstractmethod
    def build_inputs(self, request: R) -> Inputs:
        """Every refusal comes from here. This blocks, and needs no weights."""

    @abstractmethod
    def build_streaming_iter(self, engine: Engine, inputs: Inputs) -> AsyncGenerator[SpecialistEvent, None]:
        """Closing the generator cancels the work."""


AnyFamily = Family | Specialist[Any, Any]
