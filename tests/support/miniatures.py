"""Random-weight checkpoints, written by transformers, in sizes that no vector width divides."""

import json

import torch
import transformers as tf

from tests.support import published, tokenizers

CONTEXT = 512
VOCABULARY = 437
END_IDS = [2, 0]

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
_TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
_TOWER = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 48,
    "patch_size": 8,
}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_STRETCHED = {"rope_theta": 1000.0, "original_max_position_embeddings": CONTEXT // 4}

TEXT_CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**_DECODER),
    "llama3": lambda: tf.LlamaConfig(
        **_DECODER, attention_bias=True, mlp_bias=True, rope_parameters=_LLAMA3_ROPE | _STRETCHED
    ),
    "mistral": lambda: tf.MistralConfig(**_DECODER),
    "qwen2": lambda: tf.Qwen2Config(**_DECODER, rope_parameters={"rope_type": "yarn", "factor": 4.0} | _STRETCHED),
    "qwen3": lambda: tf.Qwen3Config(**_DECODER, head_dim=20, tie_word_embeddings=True),
    "qwen3_moe": lambda: tf.Qwen3MoeConfig(
        **_DECODER,
        num_experts=6,
        num_experts_per_tok=2,
        moe_intermediate_size=20,
        norm_topk_prob=True,
        mlp_only_layers=[0],
    ),
    "qwen3_5_text": lambda: tf.Qwen3_5TextConfig(**_DECODER, **published.DELTA_NET, attention_bias=True),
    "qwen3_5_moe_text": lambda: tf.Qwen3_5MoeTextConfig(
        **_DECODER, **published.DELTA_NET, **published.EXPERTS, shared_expert_intermediate_size=20
    ),
    "glm4_moe_lite": lambda: tf.Glm4MoeLiteConfig(
        **_DECODER | {"num_key_value_heads": 6},
        **{key: size for key, size in published.DEEPSEEK.items() if key.endswith(("_rank", "_dim", "_experts"))},
        moe_intermediate_size=20,
        rope_interleave=False,
    ),
    "windowed": lambda: tf.MistralConfig(**_DECODER, sliding_window=8),
    "smollm3": lambda: tf.SmolLM3Config(**_DECODER, no_rope_layer_interval=2, **_TOKEN_IDS),
    "gemma3_text": lambda: tf.Gemma3TextConfig(
        **_DECODER,
        head_dim=20,
        query_pre_attn_scalar=14,
        sliding_window=24,
        layer_types=["sliding_attention", "full_attention"],
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10_000.0},
        },
    ),
}


def _save_random(auto_class, config, folder, **generation):
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for name, parameter in model.named_parameters():
        # transformers starts biases at 0 and norms at 1, which would hide a mistake in either.
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = torch.randn_like(parameter) * 0.15 + is_gain
    if hasattr(embeddings := model.get_input_embeddings(), "embed_scale"):  # or a tied head only repeats its input
        embeddings.weight.data *= 0.3
    model.save_pretrained(folder, max_shard_size="200KB")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END_IDS, **generation}))
    return folder


def text_model(folder, kind="llama", tokenizer=None, **generation):
    (tokenizer or tokenizers.byte_level()).save_pretrained(folder)
    return _save_random(tf.AutoModelForCausalLM, TEXT_CONFIGS[kind](), folder, **generation)


def adopted(folder, model_type, differences):
    stated = {key: value for key, value in (_DECODER | _TOKEN_IDS | differences).items() if value is not ...}
    tokenizers.byte_level().save_pretrained(folder)
    return _save_random(tf.AutoModelForCausalLM, tf.AutoConfig.for_model(model_type, **stated), folder)


def smolvlm(folder, model_type="idefics3"):
    grid = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    specials = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *grid]
    tokenizer = tokenizers.byte_level(tokenizers.WITH_IMAGES, specials)
    images = tf.Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 48})
    tf.Idefics3Processor(images, tokenizer, 9, tokenizers.WITH_IMAGES).save_pretrained(folder)
    text = _DECODER | {"model_type": "llama"}
    config = tf.AutoConfig.for_model(
        model_type, vision_config=_TOWER, text_config=text, scale_factor=2, image_token_id=3, pad_token_id=0
    )
    return _save_random(tf.AutoModelForImageTextToText, config, folder)


def llava(folder, template=tokenizers.WITH_IMAGES):
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 48}, crop_size={"height": 48, "width": 48})
    tf.LlavaProcessor(
        images,
        tokenizers.byte_level(template),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    ).save_pretrained(folder)
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**_TOWER), text_config=tf.LlamaConfig(**_DECODER), image_token_index=3
    )
    return _save_random(tf.AutoModelForImageTextToText, config, folder)


def of_type(model_type, folder):
    if model_type in published.MAKERS:
        return published.MAKERS[model_type](folder)
    return smolvlm(folder, model_type) if model_type in ("idefics3", "smolvlm") else text_model(folder, model_type)
