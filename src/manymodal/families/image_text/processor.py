"""Loads a checkpoint's transformers processor, for images."""

from pathlib import Path
from typing import Any

import transformers

_VIDEO = "video_processor"


def load_processor(folder: Path) -> Any:
    try:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (ImportError, ValueError):  # a missing torchvision is reported as either
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        kind = transformers.PROCESSOR_MAPPING.get(type(config), None)
        if kind is None or _VIDEO not in kind.get_attributes():
            raise
        return _without_video(kind).from_pretrained(folder, trust_remote_code=False)


def _without_video(kind: Any) -> Any:
    """Every video processor needs torchvision, which images do not."""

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

    return Loader
