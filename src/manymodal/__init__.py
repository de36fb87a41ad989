"""An OpenAI-compatible server for text, vision and audio models.

Its public surface is the command line, HTTP, `manymodal.plugin`, and the names here, which docs/clients.md describes.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from manymodal.core.errors import ApiError, InvalidRequest, LoadError
    from manymodal.library.model import Conversation, Model, load
    from manymodal.library.results import Result, Stream

__all__ = ["ApiError", "Conversation", "InvalidRequest", "LoadError", "Model", "Result", "Stream", "load"]


def __getattr__(name: str) -> Any:
    """They come late, so that the command line starts without torch."""
    if name not in __all__:
        raise AttributeError(f"module 'manymodal' has no attribute '{name}'")
    modules = (import_module(f"manymodal.{path}") for path in ("core.errors", "library.results", "library.model"))
    return next(getattr(module, name) for module in modules if hasattr(module, name))
