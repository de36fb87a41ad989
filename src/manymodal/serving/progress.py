"""What running a request gives back, in order: Accepted, Started, and then each choice's events."""

from typing import NamedTuple

from manymodal.core.embedding import Embedded
from manymodal.core.events import Event
from manymodal.core.notices import Notice
from manymodal.core.speech import Transcribed


class Accepted(NamedTuple):
    """Nothing about the request will be refused, unless loading the model shrinks its context."""

    dropped_turns: int
    notices: tuple[Notice, ...]


class Started(NamedTuple):
    """The model is loaded, and has the request."""


class Produced(NamedTuple):
    choice: int
    event: Event | Transcribed | Embedded


Progress = Accepted | Started | Produced
