"""The published models' configs, most cut to six layers, with their towers cut in proportion."""

from bench.prompts import Json

_LAYERS = 6
_CONTROLS = (
    "<|endoftext|> <|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|> <|AUDIO|> "
    "<|audio_bos|> <|audio_eos|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|> <|quad_start|> "
    "<|quad_end|> <start_of_image> <end_of_image> <image_soft_token>"
)
IDS = {token: index for index, token in enumerate(_CONTROLS.split())}
_COMMON = {"num_hidden_layers": _LAYERS, "dtype": "bfloat16", "bos_token_id": 0, "eos_token_id": IDS["<|im_end|>"]}
_QWEN_IDS = {
    "image_token_id": IDS["<|image_pad|>"],
    "video_token_id": IDS["<|video_pad|>"],
    "vision_start_token_id": IDS["<|vision_start|>"],
    "vision_end_token_id": IDS["<|vision_end|>"],
}
_QWEN_3 = _COMMON | {"hidden_size": 2048, "intermediate_size": 6144, "max_position_embeddings": 262144}
_QWEN_3_TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
_GEMMA_3 = _COMMON | {
    "model_type": "gemma3_text",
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
}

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
    }
    | _QWEN_IDS,
    "qwen2-audio": {
        "model_type": "qwen2_audio",
        "architectures": ["Qwen2AudioForConditionalGeneration"],
        "audio_token_index": IDS["<|AUDIO|>"],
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
    "qwen2.5-vl-3b": _COMMON
    | {
        "model_type": "qwen2_5_vl",
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {
            "depth": round(32 * _LAYERS / 36),
            "fullatt_block_indexes": [4],
            "hidden_size": 1280,
            "intermediate_size": 3420,
            "num_heads": 16,
            "out_hidden_size": 2048,
            "tokens_per_second": 2,
        },
    }
    | _QWEN_IDS,
    "qwen3-vl-2b": {
        "model_type": "qwen3_vl",
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "tie_word_embeddings": True,
        "text_config": _QWEN_3
        | {
            "model_type": "qwen3_vl_text",
            "vocab_size": 151936,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rope_theta": 5e6,
            "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
        },
        "vision_config": _QWEN_3_TOWER | {"depth": round(24 * _LAYERS / 28), "deepstack_visual_indexes": [2]},
    }
    | _QWEN_IDS,
    "qwen3.5-2b": {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "tie_word_embeddings": True,
        "text_config": _QWEN_3
        | {
            "model_type": "qwen3_5_text",
            "vocab_size": 248320,
            "layer_types": ["full_attention" if index % 4 == 3 else "linear_attention" for index in range(_LAYERS)],
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e7,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [11, 11, 10],
            },
        },
        "vision_config": _QWEN_3_TOWER | {"depth": _LAYERS},
    }
    | _QWEN_IDS,
    "gemma-3-4b": _GEMMA_3 | {"architectures": ["Gemma3ForCausalLM"]},
    "gemma-3-4b-vision": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "tie_word_embeddings": True,
        "text_config": _GEMMA_3,
        "vision_config": {
            "model_type": "siglip_vision_model",
            "num_hidden_layers": round(27 * _LAYERS / 34),
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_attention_heads": 16,
            "image_size": 896,
            "patch_size": 14,
            "vision_use_head": False,
        },
        "mm_tokens_per_image": 256,
        "boi_token_index": IDS["<start_of_image>"],
        "eoi_token_index": IDS["<end_of_image>"],
        "image_token_index": IDS["<image_soft_token>"],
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

_QWEN_2_PICTURES = {"min_pixels": 3136, "max_pixels": 12845056}
_CENTRED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN_3_PICTURES = _CENTRED | {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
PREPROCESSORS: dict[str, Json] = {
    "qwen2_vl": _QWEN_2_PICTURES,
    "qwen2_5_vl": _QWEN_2_PICTURES,
    "qwen3_vl": _QWEN_3_PICTURES,
    "qwen3_5": _QWEN_3_PICTURES,
    "qwen2_audio": {"feature_size": 128},
    "gemma3": _CENTRED
    | {
        "image_processor_type": "Gemma3ImageProcessor",
        "processor_class": "Gemma3Processor",
        "size": {"height": 896, "width": 896},
    },
}
