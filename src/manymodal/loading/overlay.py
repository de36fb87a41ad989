"""A checkpoint with some of its files replaced.

transformers and vLLM read a model only from one folder. So they are given a temporary one, of links and small files.
"""

import fcntl
import json
import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from manymodal.core.checkpoint import Checkpoint

_PREFIX = "manymodal-overlay-"
_SECONDS_TO_TAKE_A_LOCK = 60


def _locked(folder: Path) -> int:
    """A descriptor, whose lock says that the folder is in use. Raises if it is so already."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove(folder: Path, lock: int | None) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if lock is not None:
        os.close(lock)


def _remove_abandoned() -> None:
    """A daemon ends by a signal, which leaves its folders behind."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            status = folder.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _SECONDS_TO_TAKE_A_LOCK:
                _remove(folder, _locked(folder))


def without_overlay_paths(message: str, model: str) -> str:
    return re.sub(rf"{re.escape(str(Path(tempfile.gettempdir(), _PREFIX)))}\w+", lambda _: model, message)


class Overlay(Checkpoint):
    def __init__(self, base: Checkpoint) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix=_PREFIX)), base.gguf)
        lock = None
        with suppress(OSError):  # where there are no locks, no folder is taken for abandoned either
            lock = _locked(self.folder)
        weakref.finalize(self, _remove, self.folder, lock)
        _remove_abandoned()
        self.base = base
        self._changes: dict[str, Path | bytes | None] = {}  # a link's target, a file's content, or nothing
        self.refresh()

    def link(self, name: str, target: Path) -> None:
        self._change(name, target.absolute())

    def write(self, name: str, content: str | Mapping[str, Any]) -> None:
        """A name in a subfolder needs the base's subfolder to be hidden first."""
        self._change(name, (content if isinstance(content, str) else json.dumps(content)).encode())

    def hide(self, names: Iterable[str]) -> None:
        for name in names:
            self._change(name, None)

    def refresh(self) -> None:
        """Shows what has been downloaded since, and restores what a cleaner of old temporary files took."""
        self.gguf = self.base.gguf
        self.folder.mkdir(mode=0o700, exist_ok=True)
        links = {path.name: path for path in self.base.folder.absolute().iterdir()}
        for name, content in (links | self._changes).items():
            if content is not None and not os.path.lexists(self.folder / name):
                self._put(name, content)

    def _change(self, name: str, content: Path | bytes | None) -> None:
        self._changes[name] = content
        if (path := self.folder / name).is_dir() and not path.is_symlink():
            shutil.rmtree(path)
            self._changes = {key: x for key, x in self._changes.items() if not key.startswith(f"{name}/")}
        path.unlink(missing_ok=True)  # or a write would go through the link, into the user's file
        if content is not None:
            self._put(name, content)

    def _put(self, name: str, content: Path | bytes) -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            if isinstance(content, Path):
                (self.folder / name).symlink_to(content)
            else:
                with (self.folder / name).open("xb") as file:
                    file.write(content)
