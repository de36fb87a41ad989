"""Random-weight bfloat16 checkpoints at the published models' widths. Prints their folders.

python -m bench.wide_checkpoints [deepseek-v2-lite] [qwen2-vl-2b] [qwen2-audio] [gemma-3-4b] ...
"""

import copy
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
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from bench.folders import CACHE
from bench.prompts import WORDS, Json
from bench.wide_configs import CONFIGS, IDS, PREPROCESSORS
from tests.support.layouts import tensors_of
from tests.support.published import write_json, write_shards

_SHARD_BYTES = 10**9
_POOL = 1 << 24
_TOKENIZER_VERSION = 2
_TEMPLATE_WORDS = ("system", "user", "assistant", "You", "are", "a", "helpful", "Audio")
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_GEMMA_MARKS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA_TEMPLATE = _TEMPLATE.replace("'<|vision_start|><|' + part.type + '_pad|><|vision_end|>'", "'<start_of_image>'")
_WITH_NO_LAYOUT = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3")


def _tokenizer(config: Json) -> PreTrainedTokenizerFast:
    """Padded with made-up words, so that whichever token random weights choose shows in the stream."""
    size = config.get("text_config", config)["vocab_size"]
    known = [*WORDS, *_TEMPLATE_WORDS]
    made_up = ("Ġq" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    # Real merges, since some models' tokenizer classes keep nothing else. A word grows from its start.
    words = [*("Ġ" + word for word in known), *known, *made_up]
    starts = dict.fromkeys(word[:end] for word in words for end in range(2, len(word) + 1))
    tokens = [*IDS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *starts][:size]
    merges = sorted(
        ((token[:-1], token[-1]) for token in tokens if token in starts), key=lambda pair: pair[0][0] != "Ġ"
    )
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(IDS))
    ends = {"bos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    gemmas = {"chat_template": _GEMMA_TEMPLATE, "extra_special_tokens": _GEMMA_MARKS}
    options = gemmas if config["model_type"] == "gemma3" else {"chat_template": _TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options, **ends)


def shapes_of(config: Json) -> dict[str, tuple[int, ...]]:
    if config["model_type"] not in _WITH_NO_LAYOUT:
        return tensors_of(config)
    with torch.device("meta"):
        module = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    return {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}


def _random_tensors(config: Json) -> Iterator[tuple[str, torch.Tensor]]:
    """Cut from one pool at random offsets, since drawing billions of numbers would take minutes."""
    pool, offsets = torch.randn(2 * _POOL, generator=torch.Generator().manual_seed(0)), random.Random(0)
    for name, shape in shapes_of(config).items():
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
    _tokenizer(config).save_pretrained(folder)
    write_json(folder, config=config)
    if preprocessor := PREPROCESSORS.get(config["model_type"]):
        write_json(folder, preprocessor_config=preprocessor)
    write_shards(folder, _random_tensors(config), _SHARD_BYTES)


def checkpoint(name: str) -> Path:
    """Written on first use, and again if its config or tokenizer changes."""
    version = hashlib.sha256(json.dumps([CONFIGS[name], _TOKENIZER_VERSION]).encode()).hexdigest()[:8]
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
