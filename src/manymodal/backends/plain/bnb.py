"""Matrices quantized by bitsandbytes, for the plain and CUDA backends."""

import logging

import torch
from torch import Tensor

from manymodal.backends.plain.matrices import Product

# transformers' defaults, but for NF4, which loses less than its FP4.
FOUR_BIT_TYPE = "nf4"
OUTLIER_THRESHOLD = 6.0
BYTES_PER_WEIGHT = {"bnb-4bit": 0.5 + 4 / 64, "bnb-8bit": 1.0}

# It would warn at every 8-bit product that it rounds the inputs to float16.
logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)


def quantized_product(name: str, weight: Tensor) -> Product:
    import bitsandbytes as bnb

    if name == "bnb-4bit":
        packed, scales = bnb.functional.quantize_4bit(weight.contiguous(), blocksize=64, quant_type=FOUR_BIT_TYPE)
        return lambda x: bnb.matmul_4bit(x, packed.t(), scales)

    state = bnb.MatmulLtState()
    state.threshold, state.has_fp16_weights, state.is_training = OUTLIER_THRESHOLD, False, False
    state.CB, state.SCB, _ = bnb.functional.int8_vectorwise_quant(weight.to(torch.float16).contiguous())
    return lambda x: bnb.matmul(x.contiguous(), state.CB, state=state)
