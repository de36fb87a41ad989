"""The layers of a SigLIP or CLIP tower."""

from collections.abc import Iterable
from typing import Any

from manymodal.backends.ops import Backend
from manymodal.layers.vit import ACTIVATIONS, LayerNames, LayerShape, Stack, load_layer
from manymodal.weights.store import Weights

NAMES = LayerNames(
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    mlp_norm="layer_norm2",
)


def load_stack(config: Any, layers: Iterable[Weights], backend: Backend) -> Stack:
    sizes = config.hidden_size, config.intermediate_size, config.num_attention_heads
    shape = LayerShape(*sizes, config.layer_norm_eps, ACTIVATIONS[config.hidden_act])
    return Stack(backend, [load_layer(shape, NAMES, layer, backend) for layer in layers])
