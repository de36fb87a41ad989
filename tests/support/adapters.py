"""LoRA adapters with random factors, written by PEFT, and PEFT's own model of each."""

import peft
import torch
import transformers as tf

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def trained(base, folder, auto_class=tf.AutoModelForCausalLM, *, seed=0, safetensors=True, **config):
    """Saves an adapter for the checkpoint in `base`, and returns PEFT's model with it. `config` is LoraConfig's."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": SEVEN} | config)
    model = peft.get_peft_model(auto_class.from_pretrained(base, dtype=torch.float32), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder, safe_serialization=safetensors)
    return model.eval()
