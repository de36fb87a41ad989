"""The real models at their published widths, with a few of their layers, on the fake GPU."""

import torch

from manymodal.backends.cache import blocks_for
from manymodal.backends.cuda.backend import CudaBackend
from tests.cuda.codes import Repeating
from tests.cuda.compiled.fake_gpu import GPU
from tests.support.bare import load_bare
from tests.support.real_sizes import MODELS, complete, resized

CONTEXT = 8192
BLOCKS = 4 * blocks_for(CONTEXT)
_DEPTHS = ("num_hidden_layers", "num_layers", "layers", "depth", "encoder_layers")


def sized(name, layers=2, dtype=torch.bfloat16, codes=None, *, int8_cache=False):
    """`codes` is what `Repeating` takes."""
    config = resized(complete(MODELS[name][0]), dict.fromkeys(_DEPTHS, layers))
    config = resized(config, {"full_attention_interval": 2, "deepstack_visual_indexes": [0]})
    if codes and "n_routed_experts" in config:  # each takes long to pack on fake tensors
        config["n_routed_experts"] = 8
    bare = load_bare(config, CudaBackend(GPU, dtype, quantizer=codes and Repeating(codes, GPU), required=True), CONTEXT)
    bare.model.has_int8_cache = int8_cache
    return bare
