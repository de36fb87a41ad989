"""FP8, with a scale for the matrix, for each row or for each block."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from manymodal.core.errors import LoadError
from manymodal.weights.formats.quantized.module import CodedMatrix, Module, Unreadable, group_size
from manymodal.weights.quantized import Coding, Quantized

_STACKS = ("gate_up_proj", "down_proj")


def _coding(width: int) -> Coding:
    return Coding(8, width, torch.float32.itemsize, "fp8")


def _in_blocks(name: str, codes: Tensor, scales: Tensor, height: int, width: int) -> Quantized:
    if codes.dtype not in (torch.float8_e4m3fn, torch.int8):
        raise LoadError(f"The tensor {name} is in {codes.dtype}. Only the E4M3 kind of FP8 is read.")
    return Quantized(codes, scales.float()[torch.arange(len(codes)) // height], width)


def scaled_matrix(module: Module, scale: str, block: Sequence[int | None] | None) -> CodedMatrix:
    outputs, inputs = module.shape("weight", None, None)
    rows, columns = (*module.shape(scale), 1, 1)[:2]
    height, width = block or (None, None)
    height, width = group_size(outputs, rows, [height]), group_size(inputs, columns, [width])

    def read() -> Quantized:
        scales = module.read(scale).view(rows, columns)
        return _in_blocks(f"{module.name}.weight", module.read("weight"), scales, height, width)

    return CodedMatrix((outputs, inputs), _coding(width), read)


def find_matrix(module: Module, config: Mapping[str, Any]) -> CodedMatrix | None:
    if not module.is_narrow("weight"):
        return None
    scale = "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"  # both multiply
    if scale not in module or module.is_narrow(scale):
        raise Unreadable(f"FP8 weights with no scale in floats for {module.name}")
    module.ignore("input_scale", "activation_scale")
    return scaled_matrix(module, scale, config.get("weight_block_size"))


def _read_expert(module: Module, stack: str, expert: int, height: int, width: int) -> Quantized:
    codes, scales = (module.read(part)[expert].T.contiguous() for part in (stack, f"{stack}_scale_inv"))
    return _in_blocks(f"{module.name}.{stack}", codes, scales, height, width)


def find_experts(module: Module, config: Mapping[str, Any]) -> dict[str, CodedMatrix]:
    """In Qwen3-VL's stacks of [experts, inputs, outputs]. Each of the stack `name` becomes the module `name.index`."""
    scales = [f"{stack}_scale_inv" for stack in _STACKS]
    if not all(map(module.is_narrow, _STACKS)) or any(part not in module or module.is_narrow(part) for part in scales):
        return {}
    up, down = (module.shape(stack, None, None, None) for stack in _STACKS)
    if up != (down[0], down[2], 2 * down[1]):
        raise Unreadable("fp8 weights whose experts are stored stacked with their outputs first")
    found, block = {}, config.get("weight_block_size") or (None, None)
    for stack, scale, (experts, inputs, outputs) in zip(_STACKS, scales, (up, down), strict=True):
        _, columns, rows = module.shape(scale, experts, None, None)
        height, width = group_size(outputs, rows, [block[0]]), group_size(inputs, columns, [block[1]])
        for expert in range(experts):
            read = partial(_read_expert, module, stack, expert, height, width)
            found[f"{module.name}.{stack}.{expert}"] = CodedMatrix((outputs, inputs), _coding(width), read)
    return found
