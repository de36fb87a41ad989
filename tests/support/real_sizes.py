"""The named families' configs, at their published dimensions."""


class Omitted:
    """A value that the real model has, but that its config.json leaves out."""

    def __init__(self, value):
        self.value = value


def published(config):
    return {k: published(v) if isinstance(v, dict) else v for k, v in config.items() if not isinstance(v, Omitted)}


def complete(config):
    return {k: complete(v) if isinstance(v, dict) else getattr(v, "value", v) for k, v in config.items()}


def resized(config, sizes):
    """With those of `sizes` that it has, at any depth."""
    return {k: resized(v, sizes) if isinstance(v, dict) else sizes.get(k, v) for k, v in config.items()}


def named(keys, *values):
    return dict(zip(keys.split(), values, strict=True))


def qwen(model_type, *sizes, **more):
    keys = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size"
    return {"model_type": model_type, **named(f"{keys} tie_word_embeddings", *sizes), **more}


def deepseek(*sizes, **more):
    keys = "hidden_size num_hidden_layers num_attention_heads intermediate_size moe_intermediate_size n_routed_experts"
    common = named("n_shared_experts num_experts_per_tok first_k_dense_replace n_group topk_group", 2, 6, 1, 1, 1)
    own = named(f"{keys} vocab_size", *sizes) | {"num_key_value_heads": sizes[2]}
    return {"model_type": "deepseek_v2", "q_lora_rank": None, "topk_method": "greedy", **common, **own, **more}


def vl2(language, **projector):
    vision = {"width": 1152, "layers": 27, "patch_size": 14, "mlp_ratio": 3.7362}
    return {
        "model_type": "deepseek_vl_v2",
        "language_config": language,
        "vision_config": vision,
        "projector_config": projector,
    }


def qwen1(layers, width, heads, inner):
    sizes = named("num_hidden_layers hidden_size num_attention_heads intermediate_size", layers, width, heads, inner)
    rules = named("layer_norm_epsilon rotary_emb_base rotary_pct no_bias use_logn_attn", 1e-6, 10000, 1.0, True, True)
    return {"model_type": "qwen", "kv_channels": 128, "vocab_size": 151936, "seq_length": 8192, **sizes, **rules}


def qwen2_vl(*sizes):
    vision = {"depth": Omitted(32), "embed_dim": Omitted(1280), "hidden_size": sizes[1]}
    return qwen("qwen2_vl", *sizes, vision_config=vision, rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]})


def qwen_tower(depth, width, inner, outputs, **more):
    return (
        named("depth hidden_size intermediate_size out_hidden_size num_heads", depth, width, inner, outputs, 16) | more
    )


def qwen3_vl(model_type, *sizes, deepstack=(), **more):
    text = qwen(f"{model_type}_text", *sizes, **more)
    vision = qwen_tower(24, 1024, 4096, sizes[1], num_position_embeddings=2304, deepstack_visual_indexes=deepstack)
    return {"model_type": model_type, "text_config": text, "vision_config": vision, "tie_word_embeddings": sizes[-1]}


DELTA_NET = {
    **named("head_dim full_attention_interval linear_key_head_dim linear_value_head_dim", 256, 4, 128, 128),
    **named("linear_num_key_heads linear_num_value_heads", 16, 16),
}
MLA = named("kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim", 512, 128, 64, 128)
MLA_OMITTED = {key: Omitted(value) for key, value in MLA.items()}
NO_MLA = dict.fromkeys(MLA, 0) | {"use_mla": False, "kv_lora_rank": None}
GROUPED = named("q_lora_rank topk_method n_group topk_group", 1536, "group_limited_greedy", 8, 3)
EXPERTS = "num_experts num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size"
COGAGENT = {
    "model_type": "chatglm",
    **named("num_layers hidden_size ffn_hidden_size padded_vocab_size", 40, 4096, 13696, 151552),
    **named("num_attention_heads multi_query_group_num kv_channels layernorm_epsilon", 32, 2, 128, 1.5625e-7),
    "vision_config": named("num_hidden_layers hidden_size num_heads intermediate_size", 63, 1792, 16, 15360)
    | named("image_size patch_size num_positions scaling_factor", 1120, 14, 6401, 8)
    | {"layer_norm_eps": 1e-6, "hidden_act": "gelu"},
}
AUDIO = {
    "model_type": "qwen2_audio",
    "audio_config": named("d_model encoder_layers encoder_attention_heads encoder_ffn_dim", 1280, 32, 20, 5120),
    "text_config": qwen("qwen2", *map(Omitted, (32, 4096, 32, 32)), 11008, 156032, Omitted(False)),
}

# The config, billions of parameters, and KiB of cache a token in bfloat16.
MODELS = {
    "DeepSeek-V2-Lite": (deepseek(2048, 27, 16, 10944, 1408, 64, 102400, **MLA), 15.7, 27 * 576 * 2 / 1024),
    "DeepSeek-V2": (deepseek(5120, 60, 128, 12288, 1536, 160, 102400, **MLA, **GROUPED), 236, 60 * 576 * 2 / 1024),
    "DeepSeek-VL2-tiny": (vl2(deepseek(1280, 12, 10, 6848, 896, 64, 129280, **NO_MLA), n_embed=1280), 3.37, 60),
    "DeepSeek-VL2-small": (vl2(deepseek(2048, 27, 16, 10944, 1408, 64, Omitted(102400), **MLA_OMITTED)), 16.1, 30.375),
    "DeepSeek-VL2": (
        vl2(
            deepseek(2560, Omitted(30), Omitted(32), 12288, 1536, 72, 129280, **MLA_OMITTED, topk_method="noaux_tc"),
            n_embed=2560,
        ),
        27.5,
        33.75,
    ),
    "Qwen2-VL-2B": (qwen2_vl(28, 1536, 12, 2, 8960, 151936, True), 2.21, 28),
    "Qwen2-VL-7B": (qwen2_vl(28, 3584, 28, 4, 18944, 152064, False), 8.29, 56),
    "Qwen2.5-VL-3B": (
        qwen("qwen2_5_vl", 36, 2048, 16, 2, 11008, 151936, True, vision_config=qwen_tower(32, 1280, 3420, 2048)),
        3.75,
        36,
    ),
    "Qwen3-VL-2B": (
        qwen3_vl("qwen3_vl", 28, 2048, 16, 8, 6144, 151936, True, head_dim=128, deepstack=[5, 11, 17]),
        2.13,
        112,
    ),
    "Qwen3.5-2B": (qwen3_vl("qwen3_5", 24, 2048, 8, 2, 6144, 248320, True, **DELTA_NET), 2.21, 12),
    "Qwen2-Audio-7B": (AUDIO, 8.4, 512),
    "CogAgent-9B": (COGAGENT, 13.906, 40),
    "Qwen-7B": (qwen1(32, 4096, 32, 22016), 7.72, 512),
    "Qwen-1.8B": (qwen1(24, 2048, 16, 11008), 1.84, 192),
    "Qwen2.5-0.5B": (qwen("qwen2", 24, 896, 14, 2, 4864, 151936, True), 0.494, 12),
    "Qwen2.5-7B": (qwen("qwen2", 28, 3584, 28, 4, 18944, 152064, False), 7.62, 56),
    "Qwen1.5-MoE-A2.7B": (
        qwen("qwen2_moe", 24, 2048, 16, 16, 5632, 151936, False, **named(EXPERTS, 60, 4, 1408, 5632)),
        14.3,
        192,
    ),
    "Qwen2-57B-A14B": (
        qwen("qwen2_moe", 28, 3584, 28, 4, 18944, 151936, False, **named(EXPERTS, 64, 8, 2560, 20480)),
        57.4,
        56,
    ),
    "Qwen3-0.6B": (qwen("qwen3", 28, 1024, 16, 8, 3072, 151936, True, head_dim=128), 0.596, 112),
    "Gemma-3-1B": (qwen("gemma3_text", 26, 1152, 4, 1, 6912, 262144, True, head_dim=256, sliding_window=512), 1.0, 26),
    "Qwen3-8B": (qwen("qwen3", 36, 4096, 32, 8, 12288, 151936, False, head_dim=128), 8.19, 144),
}
