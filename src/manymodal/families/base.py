"""The three methods that every request goes through, whatever its task."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.engine import Engine
from manymodal.core.prompt import Prompt
from manymodal.core.sampling import Sampling
from manymodal.core.tasks import Task, TaskRequest
from manymodal.media.fetch import FetchPolicy
from manymodal.prompting.chat_template import ChatTemplate
from manymodal.tokenizing.tokenizer import Tokenizer

R = TypeVar("R", bound=TaskRequest)
P = TypeVar("P", bound=Prompt)
E = TypeVar("E")

# --model-option reaches every model, so those that do not embed must let this one pass.
TRUNCATE_EMBEDDING_INPUTS = "truncate_embedding_inputs"


@dataclass(frozen=True)
class FamilyOptions:
    max_model_len: int | None = None
    fetch_policy: FetchPolicy = field(default_factory=FetchPolicy)
    model_options: Mapping[str, Any] = field(default_factory=dict)
    default_sampling: Mapping[str, Any] = field(default_factory=dict)
    default_template_variables: Mapping[str, Any] = field(default_factory=dict)


class Description(NamedTuple):
    context_length: int
    input_kinds: tuple[str, ...]
    tasks: tuple[Task, ...]  # its main one first


class BaseFamily(ABC, Generic[R, P, E]):
    """Turns requests into prompts, and an engine's outputs into events.

    Requests call it from several threads at once, so nothing that varies by request is stored on it.
    """

    config: Any
    context_length: int
    input_kinds: tuple[str, ...]
    tasks: tuple[Task, ...]
    tokenizer: Tokenizer
    vocabulary: int
    template: ChatTemplate | None = None
    takes_given_template = False  # it is not a chat model, but writes its inputs with an operator's template

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        self.checkpoint = checkpoint

    @classmethod
    @abstractmethod
    def describe(cls, checkpoint: Checkpoint, max_model_len: int | None) -> Description:
        """Without reading the tokenizer."""

    @abstractmethod
    def build_inputs(self, request: R) -> P:
        """Tokens and media. This blocks, and needs no weights."""

    @abstractmethod
    def build_generate_kwargs(self, request: R, prompt: P) -> Sampling:
        """This may block too. Every refusal comes from here or from `build_inputs`."""

    @abstractmethod
    def build_streaming_iter(self, engine: Engine, prompt: P, sampling: Sampling) -> AsyncGenerator[E, None]:
        """One choice's events. Closing the generator cancels the work."""

    @property
    def description(self) -> Description:
        return Description(self.context_length, self.input_kinds, self.tasks)

    @property
    def chats_about_text(self) -> bool:
        return self.template is not None

    def warm_up(self) -> None:
        """Does now what would otherwise be done beside the model's own streams."""

    def drop_caches(self) -> None:
        """The weights have been unloaded."""


AnyFamily = BaseFamily[Any, Any, Any]
