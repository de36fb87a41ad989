"""What the machine offers: devices, cores and free memory."""

import contextlib
import ctypes
import errno
import gc
import math
import os
from functools import cache
from pathlib import Path

import psutil
import torch

from manymodal.core.errors import LoadError

_CGROUP = Path("/sys/fs/cgroup")
_USABLE_SHARE = 0.9  # the rest is for activations, media and the server itself


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(1, device=name).zero_().cpu().to(name).device
    except Exception as error:
        raise LoadError(f"--device {name} cannot be used: {str(error).splitlines()[0][:200]}") from error


def choose_dtype(name: str, stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    # CPUs are slow at float16, and bfloat16 would lose some of its precision.
    if stored == torch.bfloat16 or (stored == torch.float16 and device.type != "cpu"):
        return stored
    return torch.float32


def _container_limit(name: str) -> list[int]:
    """The numbers in a cgroup file. None if it is absent or says "max"."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def fit_threads_to_quota() -> None:
    """torch counts the host's cores, even in a container that may use only a few."""
    if (quota := _container_limit("cpu.max")) and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), math.ceil(quota[0] / quota[1])))


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = _container_limit("memory.max") + _container_limit("memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit in limits)]))


@cache
def default_budget(device: torch.device) -> int:
    """Measured once, before any model is on the device."""
    return int(free_memory(device) * _USABLE_SHARE)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return getattr(error, "errno", None) == errno.ENOMEM or "can't allocate memory" in str(error)


def release_memory() -> None:
    """Hand what a model has let go of back to the system."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # only glibc has this, or needs it
        ctypes.CDLL(None).malloc_trim(0)
