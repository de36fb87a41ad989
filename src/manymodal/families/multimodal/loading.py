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
        kind, parts = _without_video(_processor_class(checkpoint)), {}
        if _IMAGE in kind.get_attributes():
            # Pillow's resizing where there is a choice, so that answers do not depend on what is installed.
            parts[_IMAGE] = AutoImageProcessor.from_pretrained(checkpoint.folder, backend="pil", trust_remote_code=False)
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


def _without_video(kind: Any) -> Any:
    """Every video processor needs torchvision, and we give these models no video."""

    class WithNoVideoPart(kind):  # type: ignore[misc]
        def check_argument_for_proper_class(self, name: str, argument: Any) -> Any:
            return None if name == _VIDEO else super().check_argument_for_proper_class(name, argument)

    class Loader(kind):  # type: ignore[misc]
        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in kind.get_attributes() if name != _VIDEO]

        @classmethod
        def from_dict(cls, parts: dict[str, Any], **options: Any) -> Any:
            return WithNoVideoPart.from_dict(parts | {_VIDEO: None}, **options)

    return Loader if _VIDEO in kind.get_attributes() else kind
