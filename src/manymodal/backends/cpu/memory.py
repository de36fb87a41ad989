"""Page-level control of the memory behind weights and caches."""

import contextlib
import ctypes
import math
import mmap

import torch
from torch import Tensor

_LEAST_SLAB_BYTES, _SLAB_BYTES = 32 << 20, 256 << 20
_BYTES_BETWEEN_TRIMS = 32 << 20
_CACHE_LINE = 64


def _map(size: int, advice: str) -> Tensor:
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # only Linux takes this advice
        region.madvise(getattr(mmap, advice))
    return torch.frombuffer(region, dtype=torch.uint8)


def untouched(shape: tuple[int, ...], dtype: torch.dtype, *, huge_pages: bool = False) -> Tensor:
    """Zeros that take memory a page at a time, as they are written."""
    advice = "MADV_HUGEPAGE" if huge_pages else "MADV_NOHUGEPAGE"
    return _map(math.prod(shape) * dtype.itemsize, advice).view(dtype).view(shape)


def trim_heap() -> None:
    """Hand the heap's free pages back to the system."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # only glibc has this, or needs it
        ctypes.CDLL(None).malloc_trim(0)


class WeightArena:
    """Lays weights end to end on huge pages, since a decode step streams through all of them."""

    def __init__(self) -> None:
        self._free, self._untrimmed, self._taken = torch.empty(0, dtype=torch.uint8), 0, 0

    def take(self, size: int) -> Tensor:
        """So many bytes of zeros."""
        assert size % _CACHE_LINE == 0
        self._untrimmed += size
        if self._untrimmed > _BYTES_BETWEEN_TRIMS:  # or the holes that packing leaves there grow to gigabytes
            trim_heap()
            self._untrimmed = 0
        if size > len(self._free):
            # Slabs grow with the model, since ulimit counts the untouched rest of the last one.
            slab = min(max(1, self._taken // (4 * _LEAST_SLAB_BYTES)) * _LEAST_SLAB_BYTES, _SLAB_BYTES)
            self._free = _map(max(size, slab), "MADV_HUGEPAGE")
        self._taken += size
        taken, self._free = self._free[:size], self._free[size:]
        return taken
