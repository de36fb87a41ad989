"""Miniature text encoders, as transformers saves them."""

import torch
import transformers
from tokenizers import processors

from tests.support import tokenizers

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
_OF_A_DECODER = {"num_key_value_heads": 1, "head_dim": 32}
_ONE_WINDOW = {"layer_types": ["sliding_attention", "full_attention"]}
_OWN_SIZES = {
    "modernbert": _ONE_WINDOW | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "gemma3_text": _OF_A_DECODER | _ONE_WINDOW | {"sliding_window": 8},
    "mistral": _OF_A_DECODER | {"sliding_window": 6},
    "qwen3_moe": _OF_A_DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    **dict.fromkeys(("llama", "qwen2", "qwen3"), _OF_A_DECODER),
}


def framing_tokenizer(template=None, *, types=False):
    tokenizer = tokenizers.byte_level(template, specials=("yes", "no"))
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A <|im_end|>",
        "<|im_start|> $A <|im_end|> $B:1 <|im_end|>:1",
        [("<|im_start|>", 1), ("<|im_end|>", 2)],
    )
    if types:
        tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    return tokenizer


def saved_model(folder, model_type, kind="AutoModel", tokenizer=None, **config):
    """Norms and biases are random too, or a slip in them would not show."""
    torch.manual_seed(0)
    tokenizer = tokenizer or framing_tokenizer(types=model_type in ("bert", "electra"))
    ids = {"vocab_size": len(tokenizer) + 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes = _SIZES | ids | {"max_position_embeddings": 160} | _OWN_SIZES.get(model_type, {}) | config
    model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
