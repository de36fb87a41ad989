"""The last few matrices of a reranker on our kernels. They see one state for each pair, in float32."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.families.embedding.bert import ROBERTAS
from manymodal.families.embedding.encoder import PickToken, first_token, last_token
from manymodal.families.embedding.modern_bert import modern_norm
from manymodal.families.embedding.pooling import Pooler, Transform
from manymodal.weights.store import Weights
from manymodal.weights.weight import dequantized


def classified_token(config: Any) -> PickToken | None:
    """The one that transformers' sequence classifier reads, or None if it takes their mean."""
    if config.model_type == "modernbert":
        return first_token if config.classifier_pooling == "cls" else None
    if config.model_type in ("bert", *ROBERTAS):
        return first_token
    padding = getattr(config, "pad_token_id", None)
    return lambda ids: next((place for place in range(last_token(ids), 0, -1) if ids[place] != padding), 0)


def load_classifier(config: Any, weights: Weights, device: torch.device) -> Pooler:
    width = config.hidden_size

    def linear(name: str, outputs: int, *, bias: bool = True) -> Transform:
        weight, shift = weights.linear({name: outputs}, width, bias=bias)
        matrix = weight.dequantize().to(device, torch.float32, copy=True)
        return partial(F.linear, weight=matrix, bias=None if shift is None else shift.to(matrix))

    steps: list[Transform]
    if config.model_type == "bert":
        steps = [linear("bert.pooler.dense", width), torch.tanh, linear("classifier", 1)]
    elif config.model_type in ROBERTAS:
        steps = [linear("classifier.dense", width), torch.tanh, linear("classifier.out_proj", 1)]
    elif config.model_type == "modernbert":
        dense, activation = linear("head.dense", width, bias=config.classifier_bias), config.classifier_activation
        norm = partial(apply_norm, norm=place_norm(modern_norm(config, weights, "head.norm"), device))
        steps = [dense, ACT2FN[activation], norm, linear("classifier", 1)]
    else:
        steps = [linear("score", 1, bias=False)]
    return Pooler(["mean"], steps)


def load_token_head(config: Any, weights: Weights, tokens: Mapping[int, float], device: torch.device) -> Pooler:
    """Only those tokens' rows of the output layer are kept, as their weighted sum."""
    tied = ("model.embed_tokens.weight", "embed_tokens.weight") if config.tie_word_embeddings else ()
    name = next((name for name in ("lm_head.weight", *tied) if name in weights), "lm_head.weight")
    rows = weights.values_reader(name, config.vocab_size, config.hidden_size)()[torch.tensor([*tokens])]
    row = torch.tensor([[*tokens.values()]]) @ dequantized(rows).float()
    return Pooler(["mean"], [partial(F.linear, weight=row.to(device))])
