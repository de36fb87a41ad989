"""Counts the bytes that are coming from a hub, so that a model can say how far its download is."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from huggingface_hub.utils.tqdm import tqdm

T = TypeVar("T")

_SAME_DOWNLOAD_SECONDS = 2  # a model's config, tokenizer and weights come in separate calls
_LOCK = threading.Lock()


class Download(NamedTuple):
    downloaded_bytes: int
    total_bytes: int  # of the files that have begun


@dataclass(eq=False)
class Tally:
    """Of one call to a hub's client."""

    total: int = 0
    written: int = 0
    received: int = 0  # with Xet this runs ahead of what is written

    def add(self, *, total: int = 0, written: int = 0, received: int = 0) -> None:
        with _LOCK:
            self.total += total
            self.written += written
            self.received += received

    def hugging_face_bar(self) -> type[tqdm]:
        """Its client has a bar for the bytes that it writes, one for those that it receives, and one for files."""
        tally = self

        class Bar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                kind = "received" if str(options.get("name")).endswith(".transfer") else "written"
                self._counts = kind if options.get("unit") == "B" else None
                super().__init__(*arguments, **options)

            def refresh(self, *arguments: Any, **options: Any) -> Any:
                if self._counts == "written":
                    tally.total = int(self.total or 0)
                return super().refresh(*arguments, **options)

            def update(self, n: float | None = 1) -> Any:
                if self._counts:
                    tally.add(**{self._counts: int(n or 0)})
                return super().update(n)

        return Bar

    def modelscope_callback(self) -> type:
        tally = self

        class Callback:
            def __init__(self, filename: str, file_size: int) -> None:
                tally.add(total=file_size or 0)

            def update(self, size: int) -> None:
                tally.add(written=size)

            def end(self) -> None:
                pass

        return Callback


@dataclass
class _Transfer:
    tallies: list[Tally] = field(default_factory=list)
    holders: int = 0
    ended: float = 0.0


# By model, since entries that name the same one wait for the same files.
_TRANSFERS: dict[str, _Transfer] = {}
_WATCHER: ContextVar[Callable[[str], None] | None] = ContextVar("is told of each model that is fetched", default=None)


@contextmanager
def _held(model: str) -> Iterator[_Transfer]:
    with _LOCK:
        transfer = _TRANSFERS.setdefault(model, _Transfer())
        if not transfer.holders and time.monotonic() - transfer.ended > _SAME_DOWNLOAD_SECONDS:
            transfer.tallies = []
        transfer.holders += 1
    try:
        yield transfer
    finally:
        with _LOCK:
            transfer.holders -= 1
            transfer.ended = time.monotonic()


@contextmanager
def counted(model: str) -> Iterator[Tally]:
    if watcher := _WATCHER.get():
        watcher(model)
    with _held(model) as transfer:
        transfer.tallies.append(tally := Tally())
        try:
            yield tally
        except BaseException:
            transfer.tallies.remove(tally)  # another try counts its files again
            raise


class DownloadMeter:
    """Follows a model's own files, and whatever else is fetched for it, such as a draft or another's tokenizer."""

    def __init__(self, model: str) -> None:
        self._models = frozenset([model])

    def watch(self, work: Callable[[], T]) -> T:
        """A download that it begins, or that has only just ended, counts as going on until it returns."""
        with ExitStack() as holds:

            def follow(model: str) -> None:
                self._models |= {model}
                holds.enter_context(_held(model))

            for model in self._models:
                follow(model)
            holds.callback(_WATCHER.reset, _WATCHER.set(follow))
            return work()

    def read(self) -> Download | None:
        transfers = filter(None, map(_TRANSFERS.get, self._models))
        tallies = [tally for transfer in transfers if transfer.holders for tally in transfer.tallies]
        done = sum(min(max(tally.written, tally.received), tally.total) for tally in tallies)
        return Download(done, total) if (total := sum(tally.total for tally in tallies)) else None
