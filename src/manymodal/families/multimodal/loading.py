"""Loads a checkpoint's transformers processor, without torchvision wherever that can be done."""

import importlib
import sys
from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.families.torchvision_check import torchvision_fault

_IMAGE, _VIDEO = "image_processor", "video_processor"
_NAMING_FILES = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json", "config.json")


def load_processor(checkpoint: Checkpoint) -> Any:
    try:
        kind = _taking_any_parts(_processor_class(checkpoint))
        parts: dict[str, Any] = {_VIDEO: _NoVideo()} if _VIDEO in kind.get_attributes() else {}
        if _IMAGE in kind.get_attributes():
            # Pillow's resizing where there is a choice, so that answers do not depend on what is installed.
            parts[_IMAGE] = AutoImageProcessor.from_pretrained(
                checkpoint.folder, backend="pil", trust_remote_code=False
            )
        return kind.from_pretrained(checkpoint.folder, trust_remote_code=False, **parts)
    except (ImportError, ValueError) as error:
        causes = f"{error} {error.__cause__}".lower()
        if (fault := torchvision_fault()) and "torchvision" in causes:
            raise LoadError(f"This model's processor needs torchvision, and {fault}.") from error
        raise


def _processor_class(checkpoint: Checkpoint) -> Any:
    stated = (checkpoint.read_json(file).get("processor_class") for file in _NAMING_FILES)
    paths = transformers._class_to_module
    for name in (*stated, PROCESSOR_MAPPING_NAMES.get(checkpoint.model_type)):
        if isinstance(name, str) and name in paths:
            return getattr(_imported(f"transformers.{paths[name]}"), name)
    raise LoadError(f"transformers has no processor for the model type '{checkpoint.model_type}'.")


def _imported(path: str) -> Any:
    """Pixtral's imports a function from its torchvision image processor, which the Pillow one has too."""
    try:
        return importlib.import_module(path)
    except ImportError as error:
        needy = path.replace(".processing_", ".image_processing_")
        try:
            sys.modules[needy] = importlib.import_module(path.replace(".processing_", ".image_processing_pil_"))
            return importlib.import_module(path)
        except ImportError:
            raise error from None
        finally:
            sys.modules.pop(needy, None)


class _NoVideo:
    """Every video processor needs torchvision, and we give these models no video."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


def _taking_any_parts(kind: Any) -> Any:
    """transformers would check the video part's class, and write it into a line of its log."""
    lenient = {"check_argument_for_proper_class": lambda *_: None, "__repr__": object.__repr__}
    return type(kind.__name__, (kind,), lenient)
