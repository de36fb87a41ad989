"""LoRA adapters with random factors, written by PEFT, and PEFT's own model of each."""

import json
import shutil

import peft
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from manymodal.config.settings import ModelEntry
from tests.support.http import serving_on_demand

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PROMPT = list(range(20, 200, 7))
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def trained(base, folder, auto_class=tf.AutoModelForCausalLM, *, seed=0, safetensors=True, tokens=None, **config):
    """Saves an adapter for the checkpoint in `base`, and returns PEFT's model with it. `config` is LoraConfig's."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": SEVEN} | config)
    model = auto_class.from_pretrained(base, dtype=torch.float32)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder, safe_serialization=safetensors)
    return model.eval()


def rewritten(folder, target, change_tensors=lambda tensors: tensors, **config):
    """A copy of an adapter, with other tensors, and other values in its config."""
    shutil.copytree(folder, target)
    save_file(change_tensors(load_file(folder / WEIGHTS)), target / WEIGHTS)
    (target / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | config))
    return target


def logprobs_of(model):
    """A transformers or PEFT model's, for each token of PROMPT but the first."""
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    return torch.stack([logits[place, token] for place, token in enumerate(PROMPT[1:])])


def served_logprobs(api, name):
    reply = api.complete(model=name, prompt=PROMPT, max_tokens=1, echo=True, logprobs=0, temperature=0)
    return torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(PROMPT)])


def serving_base(base, adapters=None, **keys):
    paths = {name: str(path) for name, path in (adapters or {}).items()}
    return serving_on_demand(ModelEntry(model=str(base), name="base", adapters=paths, dtype="float32", **keys))


def distance(ours, theirs):
    return float((ours - theirs).abs().max())
