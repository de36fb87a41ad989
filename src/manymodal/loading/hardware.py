"""What the machine offers: devices, cores and free memory."""

import contextlib
import ctypes
import errno
import gc
import logging
import math
import os
import resource
from functools import cache
from pathlib import Path

import psutil
import torch

from manymodal.backends.cpu.memory import trim_heap
from manymodal.backends.cuda.runtime import release_cached_memory
from manymodal.core.errors import LoadError
from manymodal.loading.cuda_fault import cuda_fault

log = logging.getLogger(__name__)

_CGROUP = Path("/sys/fs/cgroup")
_M_ARENA_MAX = -8  # from glibc's malloc.h
_USABLE_SHARE = 0.9  # the rest is for activations, media and the server itself


def choose_device(name: str) -> torch.device:
    """Plain "cuda" stands for whichever GPUs have room."""
    if name.startswith("cuda") and (fault := cuda_fault()):
        raise LoadError(f"--device {name} cannot be used. {fault}")
    if name == "cuda" or (name == "auto" and not cuda_fault()):
        return torch.device("cuda")
    try:
        return torch.empty(1, device=(name := name.replace("auto", "cpu"))).zero_().cpu().to(name).device
    except Exception as error:
        raise LoadError(f"--device {name} cannot be used: {str(error).splitlines()[0][:200]}") from error


def _gpus(device: torch.device) -> range:
    return range(torch.cuda.device_count()) if device.index is None else range(device.index, device.index + 1)


def choose_dtype(name: str, stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype = getattr(torch, name)
    elif stored == torch.bfloat16 or (stored == torch.float16 and device.type != "cpu"):
        dtype = stored
    else:  # CPUs are slow at float16, and bfloat16 would lose some of its precision
        dtype = torch.float32
    is_old = device.type == "cuda" and any(torch.cuda.get_device_capability(gpu) < (8, 0) for gpu in _gpus(device))
    if dtype == torch.bfloat16 and is_old:
        log.warning("bfloat16 needs compute capability 8, so float16 is used.")
        return torch.float16
    return dtype


def _container_limit(name: str) -> list[int]:
    """The numbers in a cgroup file. There are none if it is absent or says "max"."""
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
        return sum(gpu_room(device, 1).values())
    limits = _container_limit("memory.max") + _container_limit("memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit in limits), *_room_under_ulimit()]))


def _room_under_ulimit() -> list[int]:
    """For each limit that is set. These count all that is mapped, whether or not it has been touched."""
    used = psutil.Process().memory_info()
    mapped = {resource.RLIMIT_AS: used.vms, resource.RLIMIT_DATA: getattr(used, "data", used.rss)}
    return [
        cap - size for kind, size in mapped.items() if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]


def fit_heap_to_ulimit() -> None:
    """Threads then share one heap. With one each, ulimit would count the sum of their peaks for good."""
    if _room_under_ulimit():
        with contextlib.suppress(AttributeError, OSError, TypeError):  # only glibc has this
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def gpu_room(device: torch.device, utilization: float) -> dict[int, int]:
    """The bytes that can be taken on each GPU before more than this share of it is in use."""
    memory = {gpu: torch.cuda.mem_get_info(gpu) for gpu in _gpus(device)}
    return {gpu: max(0, int(free - total * (1 - utilization))) for gpu, (free, total) in memory.items()}


def share_of_gpus(size: int, count: int) -> float:
    """The share of each of vLLM's GPUs that holds a model of this size."""
    return size / count / torch.cuda.mem_get_info(0)[1]


@cache
def default_budgets(device: torch.device, gpu_utilization: float) -> list[int]:
    """For each GPU, or for the CPU. Measured once, before any model is there."""
    if device.type == "cuda":
        return [
            min(room, int(torch.cuda.mem_get_info(gpu)[1] * gpu_utilization))
            for gpu, room in gpu_room(device, max(gpu_utilization, _USABLE_SHARE)).items()
        ]
    return [int(free_memory(device) * _USABLE_SHARE)]


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return getattr(error, "errno", None) == errno.ENOMEM or "can't allocate memory" in str(error)


def release_memory() -> None:
    """Hand what a model has let go of back to the system."""
    gc.collect()
    release_cached_memory()
    trim_heap()
