"""Random-weight bfloat16 checkpoints at the published models' widths, most cut to six layers. Prints their folders.

python -m bench.wide_checkpoints [deepseek-v2-lite] [qwen2-vl-2b] [qwen2-audio] [gemma-3-4b] ...
"""

import hashlib
import itertools
import json
import math
import random
import shutil
import string
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from bench.folders import CACHE
from bench.prompts import WORDS, Json
from tests.support.layouts import tensors_of
from tests.support.published import write_json, write_shards

_LAYERS = 6
_SHARD_BYTES = 10**9
_POOL = 1 << 24
_CONTROLS = (
    "<|endoftext|> <|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|> <|AUDIO|> "
    "<|audio_bos|> <|audio_eos|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|> <|quad_start|> "
    "<|quad_end|>"
)
_IDS = {token: index for index, token in enumerate(_CONTROLS.split())}
_TEMPLATE_WORDS = ("system", "user", "assistant", "You", "are", "a", "helpful", "Audio")
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_COMMON = {"num_hidden_layers": _LAYERS, "dtype": "bfloat16", "bos_token_id": 0, "eos_token_id": _IDS["<|im_end|>"]}

LLAMA = "smollm2-1.7b"
CONFIGS: dict[str, Json] = {
    "deepseek-v2-lite": _COMMON
    | {
        "model_type": "deepseek_v2",
        "architectures": ["DeepseekV2ForCausalLM"],
        "vocab_size": 102400,
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "first_k_dense_replace": 1,
        "topk_method": "greedy",
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "max_position_embeddings": 163840,
        "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "mscale": 0.707,
            "mscale_all_dim": 0.707,
            "original_max_position_embeddings": 4096,
        },
    },
    "qwen2-vl-2b": _COMMON
    | {
        "model_type": "qwen2_vl",
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "vocab_size": 151936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {"depth": round(32 * _LAYERS / 28), "embed_dim": 1280, "num_heads": 16, "hidden_size": 1536},
        "image_token_id": _IDS["<|image_pad|>"],
        "video_token_id": _IDS["<|video_pad|>"],
        "vision_start_token_id": _IDS["<|vision_start|>"],
        "vision_end_token_id": _IDS["<|vision_end|>"],
    },
    "qwen2-audio": {
        "model_type": "qwen2_audio",
        "architectures": ["Qwen2AudioForConditionalGeneration"],
        "audio_token_index": _IDS["<|AUDIO|>"],
        "audio_config": {
            "d_model": 1280,
            "encoder_layers": _LAYERS,  # the published encoder and decoder are equally deep
            "encoder_attention_heads": 20,
            "encoder_ffn_dim": 5120,
        },
        "text_config": _COMMON
        | {
            "model_type": "qwen2",
            "vocab_size": 156032,
            "hidden_size": 4096,
            "intermediate_size": 11008,
            "num_attention_heads": 32,
            "num_key_value_heads": 32,
            "max_position_embeddings": 8192,
            "rope_theta": 10000,
            "rms_norm_eps": 1e-5,
        },
    },
    "gemma-3-4b": _COMMON
    | {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "vocab_size": 262208,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 1024,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi-3-mini": _COMMON
    | {
        "model_type": "phi3",
        "architectures": ["Phi3ForCausalLM"],
        "vocab_size": 32064,
        "pad_token_id": 0,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "sliding_window": 2047,
        "max_position_embeddings": 4096,
    },
    "mixtral-8x7b": _COMMON
    | {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "num_hidden_layers": 2,  # each takes 5.8 GB in float32, as the peer runs it
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 32768,
    },
    LLAMA: _COMMON
    | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 24,  # all of them, or the head would hide what each layer loses to Python
        "vocab_size": 49152,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    },
}
FAMILIES = [name for name in CONFIGS if name != LLAMA]
_PREPROCESSORS = {"qwen2_vl": {"min_pixels": 3136, "max_pixels": 12845056}, "qwen2_audio": {"feature_size": 128}}


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Padded with made-up words, so that whichever token random weights choose shows in the stream."""
    known = (space + word for word in (*WORDS, *_TEMPLATE_WORDS) for space in ("", "Ġ"))
    made_up = ("Ġq" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = dict.fromkeys([*_IDS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *known, *made_up])
    backend = Tokenizer(models.BPE(dict(zip(tokens, range(size), strict=False)), [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(_IDS))
    ends = {"bos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **ends)


def _random_tensors(config: Json) -> Iterator[tuple[str, torch.Tensor]]:
    """Cut from one pool at random offsets, since drawing billions of numbers would take minutes."""
    pool, offsets = torch.randn(2 * _POOL, generator=torch.Generator().manual_seed(0)), random.Random(0)
    for name, shape in tensors_of(config).items():
        if len(shape) == 1:
            yield name, torch.full(shape, float(name.endswith("weight")), dtype=torch.bfloat16)
            continue
        # Large embeddings keep tokens apart through the layers, so that they spread over the experts as real ones do.
        is_large = "embed_tokens" in name and not config.get("tie_word_embeddings")
        spread = 1.0 if is_large else math.prod(shape[1:]) ** -0.5
        tensor = torch.empty(shape, dtype=torch.bfloat16)
        for piece in tensor.view(-1).split(_POOL):
            piece.copy_(pool[offsets.randrange(_POOL) :][: len(piece)] * spread)
        yield name, tensor


def write_checkpoint(folder: Path, config: Json) -> None:
    _tokenizer(config.get("text_config", config)["vocab_size"]).save_pretrained(folder)
    write_json(folder, config=config)
    if preprocessor := _PREPROCESSORS.get(config["model_type"]):
        write_json(folder, preprocessor_config=preprocessor)
    write_shards(folder, _random_tensors(config), _SHARD_BYTES)


def checkpoint(name: str) -> Path:
    """Written on first use, and again if its config changes."""
    version = hashlib.sha256(json.dumps(CONFIGS[name]).encode()).hexdigest()[:8]
    folder = CACHE / "wide" / f"{name}-{version}"
    if not folder.exists():
        unfinished = folder.with_suffix(".part")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        write_checkpoint(unfinished, CONFIGS[name])
        unfinished.rename(folder)
    return folder


if __name__ == "__main__":
    for wanted in sys.argv[1:] or CONFIGS:
        print(checkpoint(wanted))
