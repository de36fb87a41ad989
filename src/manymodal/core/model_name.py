"""A model as it is written: a folder, a file or a hub id, and after a colon which of its GGUF files."""

import os
from pathlib import Path


def split_tag(model: str) -> tuple[str, str]:
    """The tag may be empty. A path's own name may hold a colon."""
    place, colon, tag = model.rpartition(":")
    return (place, tag) if colon and place and not _exists(model) else (model, "")


def found_in(folder: Path, model: str) -> str | None:
    """The model with its path taken from `folder`, if it is there. Links are kept, since their names matter."""
    joined = str(folder / model)
    return joined if _exists(split_tag(joined)[0]) else None


def expanded(path: str | Path) -> Path:
    """As a shell does, it leaves the ~ of an unknown user as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  Path's would raise


def _exists(path: str) -> bool:
    return os.path.exists(expanded(path))  # noqa: PTH110  Path's may raise
