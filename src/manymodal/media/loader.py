"""Fetches media and remembers what a family made of it, since every turn of a conversation sends it again."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from cachetools import LRUCache
from torch import Tensor

from manymodal.core.errors import InvalidRequest
from manymodal.media.downloads import bytes_of
from manymodal.media.fetch import FetchPolicy

_RECENT_BYTES = 128 << 20

Facts = TypeVar("Facts")


@dataclass(frozen=True)
class Prepared(Generic[Facts]):
    key: bytes
    tensors: Sequence[Tensor]
    facts: Facts

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class MediaLoader:
    def __init__(self, policy: FetchPolicy) -> None:
        self.policy = policy
        self._recent: LRUCache[bytes, Prepared[Any]] = LRUCache(_RECENT_BYTES, lambda prepared: prepared.nbytes)
        self._lock = threading.Lock()

    def forget(self) -> None:
        with self._lock:
            self._recent.clear()

    def fetch(self, url: str, where: str) -> bytes:
        return bytes_of(url, where, self.policy)

    def load(
        self, urls: Sequence[str], where: str, options: object, prepare: Callable[..., tuple[Sequence[Tensor], Facts]]
    ) -> Prepared[Facts]:
        """`prepare` is given each URL's bytes. The repr of `options` must cover all else that it depends on."""
        files, size, digest = [], 0, hashlib.sha256(repr(options).encode())
        for url in urls:  # always fetched, because a URL's content can change
            files.append(data := self.fetch(url, where))
            digest.update(hashlib.sha256(data).digest())
            if (size := size + len(data)) > self.policy.max_bytes:
                raise InvalidRequest(f"{where}: the frames are larger than {self.policy.max_bytes:,} bytes.", where)
        key = digest.digest()
        with self._lock:
            if known := self._recent.get(key):
                return known
        prepared = Prepared(key, *prepare(*files))
        if prepared.nbytes <= _RECENT_BYTES:
            with self._lock:
                self._recent[key] = prepared
        return prepared
