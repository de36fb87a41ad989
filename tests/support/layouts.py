"""The tensors in published files, by name and shape, written apart from the loaders."""


def prefixed(prefix, tensors):
    return {f"{prefix}.{name}": shape for name, shape in tensors.items()}


def repeated(prefix, count, tensors):
    return {f"{prefix}.{index}.{name}": shape for index in range(count) for name, shape in tensors.items()}


def plain(shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def biased(shapes):
    return plain(shapes) | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


def _mlp(width, inner):
    return plain({"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)})


def _decoder(c, layer_at):
    d, table = c["hidden_size"], (c["vocab_size"], c["hidden_size"])
    tensors = plain({"model.embed_tokens": table, "model.norm": (d,)})
    for index in range(c["num_hidden_layers"]):
        norms = plain({"input_layernorm": (d,), "post_attention_layernorm": (d,)})
        tensors |= prefixed(f"model.layers.{index}", norms | layer_at(index))
    return tensors if c.get("tie_word_embeddings") else tensors | {"lm_head.weight": table}


def qwen2(c):
    d, size = c["hidden_size"], c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    q, kv = c["num_attention_heads"] * size, c["num_key_value_heads"] * size
    qkv = {"q_proj": (q, d), "k_proj": (kv, d), "v_proj": (kv, d)}
    attention = plain(qkv | {"q_norm": (size,), "k_norm": (size,)}) if c["model_type"] == "qwen3" else biased(qkv)
    mlp = _mlp(d, c["intermediate_size"])
    if experts := c.get("num_experts"):
        mlp = repeated("experts", experts, _mlp(d, c["moe_intermediate_size"]))
        mlp |= prefixed("shared_expert", _mlp(d, c["shared_expert_intermediate_size"]))
        mlp |= plain({"gate": (experts, d), "shared_expert_gate": (1, d)})
    return _decoder(c, lambda _: prefixed("self_attn", attention | plain({"o_proj": (d, q)})) | prefixed("mlp", mlp))


def _attention(c):
    d, size = c["hidden_size"], c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    q, kv = c["num_attention_heads"] * size, c["num_key_value_heads"] * size
    return prefixed("self_attn", plain({"q_proj": (q, d), "k_proj": (kv, d), "v_proj": (kv, d), "o_proj": (d, q)}))


def llama(c):
    return _decoder(c, lambda _: _attention(c) | prefixed("mlp", _mlp(c["hidden_size"], c["intermediate_size"])))


def gemma3_text(c):
    norms = dict.fromkeys(["pre_feedforward_layernorm", "post_feedforward_layernorm"], (c["hidden_size"],))
    norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (c["head_dim"],))
    return llama(c) | repeated("model.layers", c["num_hidden_layers"], plain(norms))


def phi3(c):
    d, inner = c["hidden_size"], c["intermediate_size"]
    layer = {"self_attn.qkv_proj": (3 * d, d), "self_attn.o_proj": (d, d)}
    return _decoder(c, lambda _: plain(layer | {"mlp.gate_up_proj": (2 * inner, d), "mlp.down_proj": (d, inner)}))


def mixtral(c):
    d, inner, experts = c["hidden_size"], c["intermediate_size"], c["num_local_experts"]
    moe = repeated("experts", experts, plain({"w1": (inner, d), "w3": (inner, d), "w2": (d, inner)}))
    return _decoder(c, lambda _: _attention(c) | prefixed("block_sparse_moe", moe | plain({"gate": (experts, d)})))


def deepseek_v2(c):
    d, heads, m = c["hidden_size"], c["num_attention_heads"], c["moe_intermediate_size"]
    attention = dict.fromkeys(["q_proj", "k_proj", "v_proj", "o_proj"], (d, d))
    if c.get("use_mla", True):
        r, rq, dn, dr, dv = (
            c[key] for key in ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        )
        q = heads * (dn + dr)
        attention = {"q_a_proj": (rq, d), "q_a_layernorm": (rq,), "q_b_proj": (q, rq)} if rq else {"q_proj": (q, d)}
        attention |= {"kv_a_proj_with_mqa": (r + dr, d), "kv_a_layernorm": (r,), "kv_b_proj": (heads * (dn + dv), r)}
        attention |= {"o_proj": (d, heads * dv)}
    experts = c["n_routed_experts"]
    moe = repeated("experts", experts, _mlp(d, m)) | prefixed("shared_experts", _mlp(d, c["n_shared_experts"] * m))
    moe |= {"gate.weight": (experts, d)}
    if c["topk_method"] == "noaux_tc":
        moe |= {"gate.e_score_correction_bias": (experts,)}
    dense, first = _mlp(d, c["intermediate_size"]), c["first_k_dense_replace"]
    return _decoder(c, lambda n: prefixed("self_attn", plain(attention)) | prefixed("mlp", dense if n < first else moe))


def _qwen3_mlp(c):
    d, experts, inner = c["hidden_size"], c.get("num_experts"), c.get("moe_intermediate_size")
    if not experts:
        return _mlp(d, c["intermediate_size"])
    mlp = {
        "qwen3_next": repeated("experts", experts, _mlp(d, inner)),
        "qwen3_vl_moe_text": {
            "experts.gate_up_proj": (experts, d, 2 * inner),
            "experts.down_proj": (experts, inner, d),
        },
        "qwen3_5_moe_text": {"experts.gate_up_proj": (experts, 2 * inner, d), "experts.down_proj": (experts, d, inner)},
    }[c["model_type"]]
    if shared := c.get("shared_expert_intermediate_size"):
        mlp |= prefixed("shared_expert", _mlp(d, shared)) | plain({"shared_expert_gate": (1, d)})
    return mlp | plain({"gate": (experts, d)})


def _delta_net(c):
    d, heads, size = c["hidden_size"], c["linear_num_value_heads"], c["linear_value_head_dim"]
    z, qkv = heads * size, heads * size + 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"]
    widths = {"qkvz": qkv + z, "ba": 2 * heads}
    widths = widths if c["model_type"] == "qwen3_next" else {"qkv": qkv, "z": z, "b": heads, "a": heads}
    matrices = {f"in_proj_{name}": (width, d) for name, width in widths.items()} | {"out_proj": (d, z)}
    return plain(matrices | {"conv1d": (qkv, 1, 4), "norm": (size,)}) | dict.fromkeys(["A_log", "dt_bias"], (heads,))


def qwen3_next(c):
    """And the decoders of Qwen3.5 and Qwen3-VL. Without the mtp tensors."""
    is_hybrid, size = "linear_num_key_heads" in c, c["head_dim"]
    attention = _attention(c) | prefixed("self_attn", plain({"q_norm": (size,), "k_norm": (size,)}))
    attention["self_attn.q_proj.weight"] = ((1 + is_hybrid) * c["num_attention_heads"] * size, c["hidden_size"])

    def layer_at(index):
        is_recurrent = is_hybrid and (index + 1) % c["full_attention_interval"]
        return (prefixed("linear_attn", _delta_net(c)) if is_recurrent else attention) | prefixed("mlp", _qwen3_mlp(c))

    return _decoder(c, layer_at)


def qwen3_vl(c):
    vision, text = c["vision_config"], qwen3_next(c["text_config"] | {"tie_word_embeddings": c["tie_word_embeddings"]})
    d, inner = vision["hidden_size"], vision["intermediate_size"]
    block = {name.replace("mlp.", "mlp.linear_"): shape for name, shape in _timm_block(d, inner).items()}
    merger = {"linear_fc1": (4 * d, 4 * d), "linear_fc2": (vision["out_hidden_size"], 4 * d)}
    deepstack = len(vision["deepstack_visual_indexes"])
    tower = {
        **repeated("blocks", vision["depth"], block),
        **repeated("deepstack_merger_list", deepstack, biased(merger | {"norm": (4 * d,)})),
        **prefixed("merger", biased(merger | {"norm": (d,)})),
        **biased({"patch_embed.proj": (d, 3, 2, 16, 16)}),
        "pos_embed.weight": (vision["num_position_embeddings"], d),
    }
    nested = {name.replace("model.", "model.language_model."): shape for name, shape in text.items()}
    return nested | prefixed("model.visual", tower)


def qwen2_5_vl(c):
    d, inner = c["vision_config"]["hidden_size"], c["vision_config"]["intermediate_size"]
    block = biased({"attn.qkv": (3 * d, d), "attn.proj": (d, d)}) | plain({"norm1": (d,), "norm2": (d,)})
    block |= prefixed("mlp", biased({"gate_proj": (inner, d), "up_proj": (inner, d), "down_proj": (d, inner)}))
    merger = biased({"mlp.0": (4 * d, 4 * d), "mlp.2": (c["hidden_size"], 4 * d)}) | plain({"ln_q": (d,)})
    tower = repeated("blocks", c["vision_config"]["depth"], block) | prefixed("merger", merger)
    return qwen2(c) | prefixed("visual", tower | plain({"patch_embed.proj": (d, 3, 2, 14, 14)}))


def _timm_block(width, inner):
    matrices = {"attn.qkv": (3 * width, width), "attn.proj": (width, width), "mlp.fc1": (inner, width)}
    return biased(matrices | {"mlp.fc2": (width, inner), "norm1": (width,), "norm2": (width,)})


def deepseek_vl_v2(c):
    """Without vision.attn_pool, which is stored but never used."""
    vision, d = c["vision_config"], c["language_config"]["hidden_size"]
    width, side = vision["width"], vision.get("image_size", 384) // 14
    return {
        **prefixed("language", deepseek_v2(c["language_config"])),
        **repeated("vision.blocks", vision["layers"], _timm_block(width, int(width * vision["mlp_ratio"]))),
        **biased({"vision.patch_embed.proj": (width, 3, 14, 14), "vision.norm": (width,)}),
        **biased({"projector.layers.0": (d, 4 * width), "projector.layers.2": (d, d)}),
        "vision.pos_embed": (1, side**2, width),
        "image_newline": (d,),
        "view_seperator": (d,),
    }


def qwen2_vl(c):
    width = c["vision_config"]["embed_dim"]
    merger = {"ln_q": (width,), "mlp.0": (4 * width, 4 * width), "mlp.2": (c["hidden_size"], 4 * width)}
    return {
        **qwen2(c),
        **repeated("visual.blocks", c["vision_config"]["depth"], _timm_block(width, 4 * width)),
        **prefixed("visual.merger", biased(merger)),
        "visual.patch_embed.proj.weight": (width, 3, 2, 14, 14),
    }


def qwen2_audio(c):
    audio, text = c["audio_config"], c["text_config"]
    d, f = audio["d_model"], audio["encoder_ffn_dim"]
    layer = biased({f"self_attn.{name}_proj": (d, d) for name in ("q", "v", "out")}) | plain(
        {"self_attn.k_proj": (d, d)}
    )
    layer |= biased({"fc1": (f, d), "fc2": (d, f), "self_attn_layer_norm": (d,), "final_layer_norm": (d,)})
    return {
        **prefixed("language_model", qwen2(text)),
        **repeated("audio_tower.layers", audio["encoder_layers"], layer),
        **prefixed("audio_tower", biased({"conv1": (d, 128, 3), "conv2": (d, d, 3), "layer_norm": (d,)})),
        **biased({"multi_modal_projector.linear": (text["hidden_size"], d)}),
        "audio_tower.embed_positions.weight": (1500, d),
    }


def qwen(c):
    h, f, v = c["hidden_size"], c["intermediate_size"] // 2, c["vocab_size"]
    layer = plain({"ln_1": (h,), "ln_2": (h,), "attn.c_proj": (h, h), "mlp.w1": (f, h), "mlp.w2": (f, h)})
    layer |= plain({"mlp.c_proj": (h, f)}) | biased({"attn.c_attn": (3 * h, h)})
    outer = plain({"transformer.wte": (v, h), "transformer.ln_f": (h,), "lm_head": (v, h)})
    return outer | repeated("transformer.h", c["num_hidden_layers"], layer)


def chatglm(c):
    """Without the leftover buffer rotary_pos_emb.inv_freq."""
    h, f, v, vision = c["hidden_size"], c["ffn_hidden_size"], c["padded_vocab_size"], c["vision_config"]
    n, g, d = c["num_attention_heads"], c["multi_query_group_num"], c["kv_channels"]
    layer = plain({"input_layernorm": (h,), "post_attention_layernorm": (h,), "self_attention.dense": (h, n * d)})
    layer |= plain({"mlp.dense_h_to_4h": (2 * f, h), "mlp.dense_4h_to_h": (h, f)})
    layer |= biased({"self_attention.query_key_value": ((n + 2 * g) * d, h)})
    e, i = vision["hidden_size"], vision["intermediate_size"]
    block = {"attention.query_key_value": (3 * e, e), "attention.dense": (e, e), "mlp.fc1": (i, e), "mlp.fc2": (e, i)}
    block |= {"input_layernorm": (e,), "post_attention_layernorm": (e,)}
    projector = {"linear_proj": (h, h), "gate_proj": (f, h), "dense_h_to_4h": (f, h), "dense_4h_to_h": (h, f)}
    tower = {
        **repeated("transformer.layers", vision["num_hidden_layers"], biased(block)),
        **prefixed("linear_proj", plain(projector) | biased({"norm1": (h,)})),
        **biased({"patch_embedding.proj": (e, 3, 14, 14), "conv": (h, e, 2, 2)}),
        "patch_embedding.cls_embedding": (1, e),
        "patch_embedding.position_embedding.weight": (vision["num_positions"], e),
        "boi": (1, 1, h),
        "eoi": (1, 1, h),
    }
    outer = plain({"embedding.word_embeddings": (v, h), "output_layer": (v, h), "encoder.final_layernorm": (h,)})
    return prefixed(
        "transformer", outer | repeated("encoder.layers", c["num_layers"], layer) | prefixed("vision", tower)
    )


_LAYOUTS = {"qwen2_moe": qwen2, "qwen3": qwen2, "deepseek_v3": deepseek_v2}
_LAYOUTS |= dict.fromkeys(["qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], qwen3_vl)
_LAYOUTS |= {
    layout.__name__: layout
    for layout in (
        qwen2,
        deepseek_v2,
        deepseek_vl_v2,
        qwen2_vl,
        qwen2_5_vl,
        qwen3_vl,
        qwen3_next,
        qwen2_audio,
        qwen,
        chatglm,
        llama,
        gemma3_text,
        phi3,
        mixtral,
    )
}


def tensors_of(config):
    return _LAYOUTS[config["model_type"]](config)
