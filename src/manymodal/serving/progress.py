"""What running a request gives back, in order: Accepted, Started, and then each choice's events."""

from typing import NamedTuple

from manymodal.core.events import Event
from manymodal.families.base import SpecialistEvent


class Accepted(NamedTuple):
    """Nothing about the request will be refused, unless loading the model shrinks its context."""

    dropped_turns: int


class Started(NamedTuple):
    """The model is loaded, and has the request."""


class Produced(NamedTuple):
    choice: int
    event: Event | SpecialistEvent


Progress = Accepted | Started | Produced
