"""What another package needs to add a family. docs/architecture.md shows how."""

from manymodal.core.errors import InvalidRequest, LoadError
from manymodal.core.prompt import Prompt
from manymodal.core.request import Chat, Message, Request
from manymodal.core.sampling import Sampling
from manymodal.families.chat import Family
from manymodal.families.llama import LlamaFamily

__all__ = ["Chat", "Family", "InvalidRequest", "LlamaFamily", "LoadError", "Message", "Prompt", "Request", "Sampling"]
