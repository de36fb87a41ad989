"""Random-weight miniatures in the named families' published layouts."""

import base64
import json
import re

import torch
from safetensors.torch import save_file

from manymodal.tokenizing.tokenizer import BYTE_OF
from tests.support import tokenizers
from tests.support.layouts import tensors_of

VOCABULARY = 640
_QWEN = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "rope_theta": 100.0,
}
DEEPSEEK = _QWEN | {
    "model_type": "deepseek_v2",
    "num_key_value_heads": 3,
    "q_lora_rank": 20,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "moe_intermediate_size": 20,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
    "topk_method": "group_limited_greedy",
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.0,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 50}
DELTA_NET = {
    "head_dim": 40,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
}
_INTERLEAVED = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 3, 3]}
_QWEN3_VL = {"head_dim": 20, "rope_scaling": _INTERLEAVED}
_QWEN3_5 = DELTA_NET | {"rope_parameters": _INTERLEAVED | {"rope_theta": 100.0, "partial_rotary_factor": 0.5}}
_QWEN_TOWER = {"depth": 3, "hidden_size": 40, "intermediate_size": 56, "num_heads": 2, "out_hidden_size": 48}
_SIGMOID_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
_YARN = {
    "type": "yarn",
    "factor": 16,
    "mscale": 0.707,
    "mscale_all_dim": 0.707,
    "original_max_position_embeddings": 512,
}
_QWEN_VL_TOKENS = [
    f"<|{name}_{side}|>" for name in ("vision", "object_ref", "box", "quad") for side in ("start", "end")
]
_QWEN_VL_TEMPLATE = tokenizers.WITH_IMAGES.replace(
    "'<image>' if part.type == 'image' else part.text",
    "part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>'",
)
_GLM_TOKENS = "<|endoftext|> [gMASK] <sop> <|user|> <|assistant|> <|observation|> <|begin_of_image|> <|end_of_image|>"


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def write_shards(folder, tensors, shard_bytes):
    """`tensors` yields names and values. The shards are named as DeepSeek names its own."""
    weight_map, shard, count = {}, {}, 0

    def flush():
        nonlocal count
        count += 1
        save_file(shard, folder / (name := f"model-{count:05}-of-000099.safetensors"), {"format": "pt"})
        weight_map.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in tensors:
        if shard and sum(x.nbytes for x in shard.values()) + tensor.nbytes > shard_bytes:
            flush()
        shard[name] = tensor
    flush()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_model(folder, config, shard_bytes=100_000):
    has_delta_net = "linear_num_key_heads" in config.get("text_config", config)

    def random(name, shape):
        is_stored_less_one = has_delta_net and not re.search(r"visual|linear_attn", name)
        is_gain = len(shape) == 1 and name.endswith("weight") and not is_stored_less_one
        spread = 0.15 if len(shape) == 1 else 1.5 / torch.Size(shape[1:]).numel() ** 0.5
        return (torch.randn(shape) * spread + is_gain).bfloat16()

    torch.manual_seed(0)
    write_json(folder, config=config)
    write_shards(folder, ((name, random(name, shape)) for name, shape in tensors_of(config).items()), shard_bytes)
    return folder


def write_tiktoken(path):
    """Returns the number of ranks."""
    vocabulary = tokenizers.byte_level().backend_tokenizer.get_vocab(with_added_tokens=False)
    tokens = [token for token in sorted(vocabulary, key=vocabulary.get) if token not in tokenizers.SPECIALS]
    lines = (base64.b64encode(bytes(map(BYTE_OF.get, token))) + b" %d\n" % rank for rank, token in enumerate(tokens))
    path.write_bytes(b"".join(lines))
    return len(tokens)


def deepseek_v2(folder, **changes):
    tokenizers.byte_level().save_pretrained(folder)
    return write_model(folder, DEEPSEEK | {"rope_scaling": _YARN, "eos_token_id": 2} | changes)


def deepseek_v3(folder, **changes):
    return deepseek_v2(folder, **_SIGMOID_ROUTING | {"model_type": "deepseek_v3", "n_shared_experts": 1} | changes)


def deepseek_vl_v2(folder):
    specials = ["<|User|>", "<|Assistant|>", "<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "<|grounding|>"]
    tokenizers.byte_level(None, specials).save_pretrained(folder)
    write_json(folder, processor_config={"candidate_resolutions": [[76, 76], [152, 76], [76, 152], [152, 152]]})
    config = {
        "model_type": "deepseek_vl_v2",
        "language_config": DEEPSEEK | _SIGMOID_ROUTING | {"q_lora_rank": None},
        "vision_config": {"width": 32, "layers": 2, "patch_size": 14, "mlp_ratio": 3.7362, "image_size": 76},
        "projector_config": {"input_dim": 32, "n_embed": 48},
    }
    return write_model(folder, config)


def qwen2_moe(folder):
    tokenizers.byte_level().save_pretrained(folder)
    return write_model(folder, _QWEN | _SHARED_EXPERT | {"model_type": "qwen2_moe"})


def _qwen_vl_token_ids(folder):
    """It writes the tokenizer."""
    tokenizer = tokenizers.byte_level(_QWEN_VL_TEMPLATE, [*_QWEN_VL_TOKENS, "<|image_pad|>", "<|video_pad|>"])
    tokenizer.save_pretrained(folder)
    spellings = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    return {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in spellings.items()}


def _qwen2_with_tower(folder, model_type, vision):
    write_json(folder, preprocessor_config={"min_pixels": 3136, "max_pixels": 200_704})
    own = {
        "model_type": model_type,
        "vision_config": vision,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
    }
    return write_model(folder, _QWEN | _qwen_vl_token_ids(folder) | own)


def qwen2_vl(folder):
    write_json(folder, generation_config={"do_sample": True, "temperature": 0.01, "top_k": 1, "top_p": 0.001})
    return _qwen2_with_tower(folder, "qwen2_vl", {"depth": 2, "embed_dim": 40, "num_heads": 2, "hidden_size": 48})


def qwen2_5_vl(folder):
    windows = {"window_size": 84, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    return _qwen2_with_tower(folder, "qwen2_5_vl", _QWEN_TOWER | windows)


def _qwen3_with_tower(folder, model_type, text, deepstack=()):
    colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "patch_size": 16}
    write_json(
        folder,
        preprocessor_config=colours | {"size": {"shortest_edge": 16_384, "longest_edge": 262_144}},
        video_preprocessor_config=colours | {"size": {"shortest_edge": 4096, "longest_edge": 25_165_824}},
    )
    config = {
        "model_type": model_type,
        "tie_word_embeddings": False,
        "text_config": _QWEN | text | {"model_type": f"{model_type}_text"},
        "vision_config": _QWEN_TOWER | {"num_position_embeddings": 25, "deepstack_visual_indexes": list(deepstack)},
    }
    return write_model(folder, config | _qwen_vl_token_ids(folder))


def qwen3_vl(folder):
    """Even its last layer gets deepstack features."""
    return _qwen3_with_tower(folder, "qwen3_vl", _QWEN3_VL, deepstack=[0, 1])


def qwen3_vl_moe(folder):
    return _qwen3_with_tower(folder, "qwen3_vl_moe", _QWEN3_VL | EXPERTS | {"norm_topk_prob": True}, deepstack=[2])


def qwen3_5(folder):
    return _qwen3_with_tower(folder, "qwen3_5", _QWEN3_5)


def qwen3_5_moe(folder):
    return _qwen3_with_tower(folder, "qwen3_5_moe", _QWEN3_5 | _SHARED_EXPERT)


def qwen3_next(folder):
    tokenizers.byte_level().save_pretrained(folder)
    own = {"model_type": "qwen3_next", "partial_rotary_factor": 0.25}
    return write_model(folder, _QWEN | DELTA_NET | _SHARED_EXPERT | own)


def qwen2_audio(folder):
    tokenizer = tokenizers.byte_level(specials=["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"])
    tokenizer.save_pretrained(folder)
    write_json(folder, preprocessor_config={"feature_size": 128})
    config = {
        "model_type": "qwen2_audio",
        "audio_token_index": tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
        "audio_config": {"d_model": 40, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 56},
        "text_config": _QWEN | {"model_type": "qwen2"},
    }
    return write_model(folder, config)


def qwen(folder):
    end = write_tiktoken(folder / "qwen.tiktoken")
    write_json(folder, generation_config={"chat_format": "chatml", "eos_token_id": end, "max_window_size": 1500})
    rotary = {
        "rotary_emb_base": 100,
        "rotary_pct": 1.0,
        "seq_length": 64,
        "use_dynamic_ntk": True,
        "use_logn_attn": True,
    }
    own = {"model_type": "qwen", "kv_channels": 16, "layer_norm_epsilon": 1e-6, "no_bias": True}
    return write_model(folder, _QWEN | rotary | own)


def write_glm_tokenizer(folder):
    """Returns the first special token."""
    first = write_tiktoken(folder / "tokenizer.model")
    added = {first + index: {"content": token} for index, token in enumerate(_GLM_TOKENS.split())}
    write_json(folder, tokenizer_config={"added_tokens_decoder": added})
    return first


def chatglm(folder):
    first = write_glm_tokenizer(folder)
    vision = {"hidden_size": 40, "num_hidden_layers": 2, "num_heads": 2, "intermediate_size": 56, "hidden_act": "gelu"}
    vision |= {"image_size": 84, "patch_size": 14, "num_positions": 37, "scaling_factor": 8, "layer_norm_eps": 1e-6}
    config = {"model_type": "chatglm", "vision_config": vision, "eos_token_id": [first, first + 3, first + 5]}
    config |= {"num_layers": 2, "hidden_size": 48, "ffn_hidden_size": 72, "padded_vocab_size": VOCABULARY}
    config |= {"num_attention_heads": 4, "multi_query_group_num": 2, "kv_channels": 12, "layernorm_epsilon": 1e-6}
    return write_model(folder, config | {"seq_length": 8192, "original_rope": False})


_QWENS = qwen, qwen2_moe, qwen2_vl, qwen2_audio, qwen2_5_vl, qwen3_vl, qwen3_vl_moe, qwen3_next, qwen3_5, qwen3_5_moe
MAKERS = {make.__name__: make for make in (deepseek_v2, deepseek_v3, deepseek_vl_v2, chatglm, *_QWENS)}
