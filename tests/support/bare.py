"""Models with random weights, built from a config with no family or loader, so with only torch and transformers."""

import asyncio
import copy
import math
import zlib
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from manymodal.backends.cache import CacheLayout, blocks_for
from manymodal.core.checkpoint import ConfigValues
from manymodal.engines.batched.engine import BatchedEngine
from manymodal.families.cogagent import config as cogagent
from manymodal.families.cogagent.decoder import ChatGlm
from manymodal.families.cogagent.encoder import CogAgentEncoder
from manymodal.families.deepseek_v2.decoder import DeepseekV2, with_defaults
from manymodal.families.deepseek_vl2 import config as deepseek_vl2
from manymodal.families.deepseek_vl2.encoder import DeepseekVl2Encoder
from manymodal.families.qwen1.decoder import Qwen1
from manymodal.families.qwen2_5_vl.encoder import Qwen25VlEncoder
from manymodal.families.qwen2_audio.encoder import Qwen2AudioEncoder
from manymodal.families.qwen2_vl.decoder import Qwen2Vl
from manymodal.families.qwen2_vl.encoder import Qwen2VlEncoder
from manymodal.families.qwen3_next.decoder import Qwen3Next
from manymodal.families.qwen3_vl.decoder import Qwen3Vl
from manymodal.families.qwen3_vl.encoder import Qwen3VlEncoder, deepstack_sources
from manymodal.layers.llama import Llama
from manymodal.layers.model import Model
from manymodal.weights.formats.file import TensorInfo
from manymodal.weights.store import Weights
from tests.support.layouts import tensors_of

# The decoder, the tower and where the tower's weights are.
_QWEN_VL = {
    "qwen2_vl": (Qwen2Vl, Qwen2VlEncoder, "visual"),
    "qwen2_5_vl": (Qwen2Vl, Qwen25VlEncoder, "visual"),
    "qwen3_vl": (Qwen3Vl, Qwen3VlEncoder, "model.visual"),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], (Qwen3Next, Qwen3VlEncoder, "model.visual")),
}


class RandomFile:
    """Each tensor is drawn when it is read, from a seed that its name gives."""

    def __init__(self, config, device, dtype):
        self.tensors = {name: TensorInfo(shape, dtype.itemsize, dtype) for name, shape in tensors_of(config).items()}
        self._device, self._dtype = device, dtype

    def read(self, name):
        shape = self.tensors[name].shape
        torch.manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, device=self._device, dtype=self._dtype)
        if len(shape) == 1:
            return values.mul_(0.1).add_(float(name.endswith("weight")))
        # Large embeddings keep tokens apart through the layers, so that they spread over the experts as real ones do.
        return values if "embed_tokens" in name else values.mul_(math.prod(shape[1:]) ** -0.5)


class Bare(NamedTuple):
    model: Model
    vocabulary: int
    media: Any  # a small input for its encoder, if it has one


def _pixels(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _parts(stated, weights, backend, context_length):
    """The architecture, the encoder and an input for that."""
    match stated["model_type"]:
        case "deepseek_v2":
            return DeepseekV2(with_defaults(stated), context_length), None, None
        case "deepseek_vl_v2":
            config = deepseek_vl2.read_config(stated)
            encoder = DeepseekVl2Encoder(config.vision_config, config.projector_config, weights, backend)
            view = _pixels(3, *[config.vision_config.image_size] * 2)
            return DeepseekV2(config.text_config, context_length, vl=True), partial(encoder, view), view
        case "chatglm":
            config = cogagent.read_config(stated)
            encoder = CogAgentEncoder(config, weights.under("transformer.vision"), backend)
            return ChatGlm(config), encoder, _pixels(3, *[config.vision_config.image_size] * 2)
        case "qwen":
            return Qwen1(ConfigValues(**stated)), None, None
    config = transformers.AutoConfig.for_model(**stated)
    text = config.get_text_config()
    if config.model_type == "gemma3_text":
        from manymodal.families.gemma3 import Gemma3  # which needs the whole package

        return Gemma3(text, context_length), None, None
    if config.model_type in _QWEN_VL:
        (decoder_class, encoder_class, tower), vision = _QWEN_VL[config.model_type], config.vision_config
        bodies = "model.language_model", "model"
        decoder = decoder_class(text, context_length, bodies=bodies, tied=config.tie_word_embeddings)
        decoder.deepstack_layers = len(deepstack_sources(vision))
        picture = _pixels(1, 3, 8 * vision.patch_size, 4 * vision.patch_size)
        return decoder, encoder_class(vision, weights.under(tower), backend), picture
    if config.model_type == "qwen2_audio":
        encoder = partial(Qwen2AudioEncoder(config, weights, backend), frames=50)
        decoder = Llama(text, context_length, bodies=("language_model.model",), head="language_model.lm_head")
        return decoder, encoder, _pixels(128, 52)
    return Llama(text, context_length), None, None


def load_bare(config, backend, context_length, drawn_on=None):
    weights = Weights(Path("random"), [RandomFile(config, drawn_on or backend.device, torch.bfloat16)])
    architecture, encoder, media = _parts(copy.deepcopy(config), weights, backend, context_length)
    model = architecture.load(weights, backend)
    model.encoder = encoder
    return Bare(model, len(model.head.weight), media)


def engine_of(bare, limits, context_length, cache_tokens):
    layout = CacheLayout(bare.model.cache_specs, bare.model.backend.dtype)
    return BatchedEngine(
        bare.model,
        blocks=dict.fromkeys(layout.block_bytes, blocks_for(cache_tokens)),
        states=3 * limits.sequences if layout.state_bytes else 0,
        limits=limits,
        context_length=context_length,
        stall_timeout=600,
    )


def generate(engine, jobs):
    """The outputs of each (prompt, sampling), all submitted at once."""

    async def one(prompt, sampling):
        return [output async for output in engine.generate(prompt, sampling)]

    async def gather():
        return await asyncio.gather(*(one(*job) for job in jobs))

    return asyncio.run(gather())
