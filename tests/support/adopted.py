"""Configs of architectures that have no layers of ours, each chosen for something that the others do not do."""

WINDOW, TRAINED_CONTEXT = 12, 48

_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_FOUR = {"num_hidden_layers": 4}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 28}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 20, "n_group": 2, "topk_group": 1}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "original_max_position_embeddings": TRAINED_CONTEXT,
    "short_factor": [1 + index / 6 for index in range(6)],
    "long_factor": [2.0 + index for index in range(6)],
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_UNSET = {"num_key_value_heads": ..., "intermediate_size": ...}

# By name: the model type, and how it differs from the usual miniature. A value of ... leaves a key out.
ADOPTED = {
    "soft caps": ("gemma2", _FOUR | _ALTERNATING | {"head_dim": 20, "attn_logit_softcapping": 0.5}),
    "shared caches": (
        "gemma4_text",
        _FOUR
        | _ALTERNATING
        | {"head_dim": 16, "global_head_dim": 32, "num_kv_shared_layers": 2}
        | {"vocab_size_per_layer_input": 437, "hidden_size_per_layer_input": 8},
    ),
    "sinks": ("gpt_oss", _FOUR | _ALTERNATING | _EXPERTS | {"head_dim": 16}),
    "chunks": (
        "llama4_text",
        _FOUR | _EXPERTS | {"intermediate_size_mlp": 40, "head_dim": 12, "attention_chunk_size": 24, "floor_scale": 8},
    ),
    "experts": ("mixtral", _EXPERTS),
    "experts that are indexed": ("jetmoe", _EXPERTS | {"num_attention_heads": ..., "kv_channels": 12}),
    "latent attention": (
        "deepseek_v3",
        _ROUTED
        | {"n_routed_experts": 6, "first_k_dense_replace": 1, "num_key_value_heads": 6}
        | {"kv_lora_rank": 20, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 10},
    ),
    "split on loading": ("sarvam_moe", _ROUTED | {"num_experts": 6, "head_dim": 12}),
    "LongRoPE, recomputed": (
        "phi3",
        {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": TRAINED_CONTEXT},
    ),
    "LongRoPE, kept": ("llama", {"rope_parameters": _LONG_ROPE}),
    "transposed weights": ("gpt2", _UNSET),
    "its own linear class": ("falcon", _UNSET),
    "an integer for the past": ("opt", _UNSET | {"ffn_dim": 100, "word_embed_proj_dim": 40}),
    "short convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "Mamba-2": (
        "granitemoehybrid",
        _HYBRID | _EXPERTS | {"mamba_n_heads": 6, "mamba_d_state": 8, "shared_intermediate_size": 40},
    ),
    "Mamba-1 alone": ("mamba", _UNSET | {"num_attention_heads": ..., "state_size": 4}),
    "a scan that starts from zeros": (
        "zamba",
        _FOUR | {"layers_block_type": ["mamba", "hybrid"] * 2, "mamba_d_state": 4, "n_mamba_heads": 2},
    ),
    "states in the module": (
        "recurrent_gemma",
        {"num_hidden_layers": 3, "attention_window_size": WINDOW, "num_attention_heads": 3, "num_key_value_heads": 1},
    ),
}
