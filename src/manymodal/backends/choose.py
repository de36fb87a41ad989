"""Picks the fastest kernels that a device and dtype allow."""

import logging
from collections.abc import Sequence
from functools import partial

import torch

from manymodal.backends.ops import Kernels
from manymodal.backends.plain.backend import PlainKernels
from manymodal.backends.plain.bnb import quantized_product
from manymodal.core.errors import LoadError

log = logging.getLogger(__name__)


def choose_kernels(
    device: torch.device,
    dtype: torch.dtype,
    wanted: str = "auto",
    quantization: str | None = None,
    layer_devices: Sequence[torch.device] = (),
) -> Kernels:
    """`wanted` is "auto", "plain" or the name of an instruction set."""
    if quantization == "int8":
        if isinstance(found := _native_kernels(device, dtype, wanted, int8=True), str):
            raise LoadError(f"--quantization int8 cannot be used: {found}. bnb-8bit runs anywhere.")
        return found
    if wanted == "plain" or (wanted == "auto" and (device.type != "cpu" or quantization)):
        kind = PlainKernels
        if wanted == "auto" and device.type == "cuda":
            from manymodal.backends.cuda.backend import CudaKernels  # late, since it brings in torch's compiler

            kind = CudaKernels
        kernels = kind(device, dtype, layer_devices, partial(quantized_product, quantization) if quantization else None)
        kernels.name += f" with {quantization}" if quantization else ""
        return kernels
    if quantization:
        raise LoadError(f"--kernels {wanted} cannot be used with {quantization}. Leave it out.")
    if not isinstance(found := _native_kernels(device, dtype, wanted), str):
        return found
    if wanted != "auto":
        raise LoadError(f"--kernels {wanted} cannot be used: {found}.")
    log.warning("Running on the slower plain PyTorch kernels: %s.", found)
    return PlainKernels(device, dtype)


def _native_kernels(device: torch.device, dtype: torch.dtype, wanted: str, *, int8: bool = False) -> Kernels | str:
    """Or what stands in their way."""
    if wanted == "plain":
        return "the plain kernels lack it"
    try:
        from manymodal.backends.cpu import backend as native
    except ImportError:
        return "the native kernels were not built; reinstall with a C++ compiler and Python's headers present"
    usable = native.instruction_sets()
    if device.type != "cpu" or dtype not in native.DTYPES:
        return "the native kernels run on a CPU, in bfloat16 or float32"
    if chosen := [name for name in usable if wanted in ("auto", name)]:
        return native.NativeKernels(chosen[0], dtype, int8=int8)
    return f"the choices on this processor are {', '.join([*usable, 'plain'])}"
