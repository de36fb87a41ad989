"""Picks the fastest backend that a device and dtype allow."""

import logging
from collections.abc import Sequence
from functools import partial

import torch

from manymodal.backends.ops import Backend
from manymodal.backends.plain.backend import PlainBackend
from manymodal.backends.plain.bnb import quantized_product
from manymodal.core.errors import LoadError

log = logging.getLogger(__name__)


def choose_backend(
    device: torch.device,
    dtype: torch.dtype,
    wanted: str = "auto",
    quantization: str | None = None,
    layer_devices: Sequence[torch.device] = (),
) -> Backend:
    """`wanted` is "auto", "plain" or the name of an instruction set."""
    if quantization == "int8":
        if isinstance(found := _cpu_backend(device, dtype, wanted, int8=True), str):
            raise LoadError(f"--quantization int8 cannot be used: {found}. bnb-8bit runs anywhere.")
        return found
    if wanted == "plain" or (wanted == "auto" and (device.type != "cpu" or quantization)):
        kind = PlainBackend
        if wanted == "auto" and device.type == "cuda":
            from manymodal.backends.cuda.backend import CudaBackend  # late, since it brings in torch's compiler

            kind = CudaBackend
        backend = kind(device, dtype, layer_devices, partial(quantized_product, quantization) if quantization else None)
        backend.name += f" with {quantization}" if quantization else ""
        return backend
    if quantization:
        raise LoadError(f"--kernels {wanted} cannot be used with {quantization}. Leave it out.")
    if not isinstance(found := _cpu_backend(device, dtype, wanted), str):
        return found
    if wanted != "auto":
        raise LoadError(f"--kernels {wanted} cannot be used: {found}.")
    log.warning("Running on the slower plain PyTorch kernels: %s.", found)
    return PlainBackend(device, dtype)


def _cpu_backend(device: torch.device, dtype: torch.dtype, wanted: str, *, int8: bool = False) -> Backend | str:
    """Or what stands in their way."""
    if wanted == "plain":
        return "the plain kernels lack it"
    try:
        from manymodal.backends.cpu import backend as cpu
    except ImportError:
        return "the native kernels were not built; reinstall with a C++ compiler and Python's headers present"
    usable = cpu.instruction_sets()
    if device.type != "cpu" or dtype not in cpu.DTYPES:
        return "the native kernels run on a CPU, in bfloat16 or float32"
    if chosen := [name for name in usable if wanted in ("auto", name)]:
        return cpu.CpuBackend(chosen[0], dtype, int8=int8)
    return f"the choices on this processor are {', '.join([*usable, 'plain'])}"
