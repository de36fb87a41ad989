"""Keeps encoders' outputs, so that each picture is encoded once."""

from collections.abc import Iterable

from cachetools import LRUCache
from torch import Tensor

from manymodal.core.prompt import MediaSpan
from manymodal.nn.decoder import MediaEncoder

_RECENT_BYTES = 256 << 20


class MediaCache:
    """What unfinished requests use is always kept, however large. The rest is kept while it is recent."""

    def __init__(self, encode: MediaEncoder | None, recent_bytes: int = _RECENT_BYTES) -> None:
        self._encode = encode
        self._users: dict[bytes, int] = {}
        self._in_use: dict[bytes, Tensor] = {}
        self._recent: LRUCache[bytes, Tensor] = LRUCache(recent_bytes, getsizeof=lambda x: x.nbytes)

    def __contains__(self, key: object) -> bool:
        return key in self._in_use

    def clear(self) -> None:
        for table in (self._users, self._in_use, self._recent):
            table.clear()

    def hold(self, spans: Iterable[MediaSpan]) -> None:
        for span in spans:
            self._users[span.key] = self._users.get(span.key, 0) + 1
            if span.key in self._recent:
                self._in_use[span.key] = self._recent.pop(span.key)

    def release(self, spans: Iterable[MediaSpan]) -> None:
        for span in spans:
            self._users[span.key] -= 1
            if self._users[span.key] == 0:
                del self._users[span.key]
                embeddings = self._in_use.pop(span.key, None)
                if embeddings is not None and embeddings.nbytes <= self._recent.maxsize:
                    self._recent[span.key] = embeddings

    def embeddings(self, span: MediaSpan) -> Tensor:
        """The span must be held."""
        if span.key not in self._in_use:
            assert self._encode is not None, "this model has no media encoder"
            embeddings = self._encode(span.payload)
            if len(embeddings) != span.length:
                raise ValueError(f"the encoder made {len(embeddings)} embeddings for {span.length} tokens")
            self._in_use[span.key] = embeddings.clone()
        return self._in_use[span.key]
