"""Downloads a request's media on the event loop, so that waiting on the network holds no thread."""

import asyncio
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from manymodal.core.errors import InvalidRequest, QueueFull
from manymodal.media.fetch import FetchPolicy, download, fetch, is_web_url
from manymodal.media.unusable import Unusable

ALL_BYTES = 256 << 20  # of the requests in flight together
REQUEST_BYTES = 192 << 20
SECONDS = 120
_SMALL_BYTES = 256 << 10  # a request that has no more than this is never turned away
_AT_ONCE = 4


class DownloadFailed(InvalidRequest):
    """Its `param` is the part's place in the request."""


class StillDownloading(Exception):
    """Ends a worker's attempt at a request, which is made again once the download is over."""

    def __init__(self, url: str) -> None:
        self.url = url


class _Held:
    """The library's event loop and a server's may share a process."""

    total = 0
    lock = threading.Lock()


class Downloads:
    """One request's. A failure is kept until the bytes are asked for, since they may never be."""

    def __init__(self, policy: FetchPolicy) -> None:
        self._policy = policy
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._outcomes: dict[str, bytes | str | QueueFull] = {}  # a text says why it failed
        self._sizes: dict[str, int] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._deadline = asyncio.get_running_loop().time() + SECONDS

    async def wait_for(self, urls: Iterable[str]) -> None:
        """Returns early if one fails, since that is likely to be the request's end."""
        wanted = dict.fromkeys(filter(is_web_url, urls))
        self._tasks |= {url: asyncio.create_task(self._download(url)) for url in wanted if url not in self._tasks}
        waiting = [url for url in wanted if url not in self._outcomes]
        while waiting:
            done, _ = await asyncio.wait([self._tasks[url] for url in waiting], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            if any(not isinstance(self._outcomes.get(url, b""), bytes) for url in waiting):
                return
            waiting = [url for url in waiting if url not in self._outcomes]

    def close(self) -> None:
        for url, task in self._tasks.items():
            task.cancel()
            self._release(url)
        self._outcomes.clear()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """In the block, this thread's `bytes_of` draws on these."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def take(self, url: str, where: str) -> bytes:
        match self._outcomes.get(url):
            case bytes(data):
                return data
            case str(reason):
                raise DownloadFailed(f"{where}: {reason}.", where)
            case QueueFull() as error:
                raise error
        raise StillDownloading(url)

    async def _download(self, url: str) -> None:
        try:
            async with asyncio.timeout_at(self._deadline), self._turns:
                self._outcomes[url] = await download(url, self._policy, partial(self._hold, url))
        except Unusable as error:
            self._outcomes[url] = str(error)
        except TimeoutError:
            self._outcomes[url] = f"the request's downloads took more than {SECONDS} s"
        except QueueFull as error:
            self._outcomes[url] = QueueFull(error.message)  # without the traceback, which holds what had come
        finally:
            if not isinstance(self._outcomes.get(url), bytes):
                self._release(url)

    def _hold(self, url: str, size: int) -> None:
        if (own := sum(self._sizes.values()) + size) > REQUEST_BYTES:
            raise Unusable(f"the request's downloads are larger than {REQUEST_BYTES >> 20} MiB together")
        with _Held.lock:
            if _Held.total + size > ALL_BYTES and own > _SMALL_BYTES:
                raise QueueFull("The server holds too many large downloads. Try again shortly.")
            _Held.total += size
        self._sizes[url] = self._sizes.get(url, 0) + size

    def _release(self, url: str) -> None:
        with _Held.lock:
            _Held.total -= self._sizes.pop(url, 0)


_current: ContextVar[Downloads | None] = ContextVar("downloads", default=None)


def bytes_of(url: str, where: str, policy: FetchPolicy) -> bytes:
    """For a worker thread. It waits on the network only where a family is called outside the pipeline."""
    downloads = _current.get()
    return downloads.take(url, where) if downloads and is_web_url(url) else fetch(url, where, policy)
