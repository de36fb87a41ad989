"""torchvision is optional, but transformers imports it for every model if it is installed."""

import importlib
import logging
import sys
from functools import cache
from importlib.util import find_spec

log = logging.getLogger(__name__)

_NAME = "torchvision"


@cache
def torchvision_fault() -> str | None:
    """Why it cannot be used, and what to do. One that fails to import is hidden, so that other models still load."""
    if find_spec(_NAME) is None:
        return "torchvision is not installed. Install manymodal with its extra, as in: pip install '.[torchvision]'"
    try:
        importlib.import_module(_NAME)
    except Exception as error:
        fault = (
            f"torchvision is installed but fails to import ({type(error).__name__}: {error}). "
            "Install the release that goes with this torch, from the same package index"
        )
        log.warning("%s. Until then, models that need it cannot be loaded.", fault)
        sys.modules[_NAME] = None  # type: ignore[assignment]
        if checks := sys.modules.get("transformers.utils.import_utils"):
            checks.is_torchvision_available.cache_clear()
        return fault
    return None
