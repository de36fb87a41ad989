"""What another package needs to add a family. docs/architecture.md shows how."""

from manymodal.core.engine import Engine, Output
from manymodal.core.errors import InvalidRequest, LoadError
from manymodal.core.events import CallArguments, CallStart, Event, Finish, Reasoning, Text, Usage
from manymodal.core.prompt import Prompt
from manymodal.core.request import Chat, Message, Request
from manymodal.core.sampling import Sampling
from manymodal.families.chat import Family
from manymodal.families.llama import LlamaFamily

__all__ = [
    "CallArguments",
    "CallStart",
    "Chat",
    "Engine",
    "Event",
    "Family",
    "Finish",
    "InvalidRequest",
    "LlamaFamily",
    "LoadError",
    "Message",
    "Output",
    "Prompt",
    "Reasoning",
    "Request",
    "Sampling",
    "Text",
    "Usage",
]
