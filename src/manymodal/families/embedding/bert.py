"""BERT and RoBERTa on our kernels. A batch's inputs lie end to end, so nothing is spent on padding."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from manymodal.backends.cache import BLOCK_TOKENS, blocks_for
from manymodal.backends.ops import Backend
from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.backends.step import Segment, step_of
from manymodal.layers.norm import layer_norm
from manymodal.layers.vit import ACTIVATIONS, LayerShape, missing_activation
from manymodal.weights.store import Weights

_ROBERTAS = ("roberta", "xlm-roberta", "camembert")


def first_position(config: Any) -> int:
    """These models number their positions from just above the padding token's id."""
    return config.pad_token_id + 1 if config.model_type in (*_ROBERTAS, "mpnet") else 0


def missing_feature(config: Any, weights: Weights) -> str | None:
    if config.model_type not in ("bert", *_ROBERTAS):
        return f"the {config.model_type} architecture"
    if getattr(config, "is_decoder", False) or getattr(config, "position_embedding_type", "absolute") != "absolute":
        return "causal attention or relative positions in BERT"
    return missing_activation(config.hidden_act) or ("these tensors' names" if _prefix(weights) is None else None)


def _prefix(weights: Weights) -> str | None:
    """None if the tensors have names that only transformers can make sense of."""
    prefixes = ("embeddings", "bert.embeddings", "roberta.embeddings")
    return next((p.removesuffix("embeddings") for p in prefixes if f"{p}.LayerNorm.weight" in weights), None)


class BertEncoder:
    def __init__(self, config: Any, weights: Weights, backend: Backend, most_tokens: int, most_inputs: int) -> None:
        width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        shape = LayerShape(width, inner, config.num_attention_heads, eps, ACTIVATIONS[config.hidden_act])
        if prefix := _prefix(weights):
            weights = weights.under(prefix.removesuffix("."))

        def table(name: str, rows: int) -> Tensor:
            stored = weights.tensor(f"embeddings.{name}_embeddings.weight", rows, width)
            return stored.to(backend.device, backend.dtype)

        self._words = table("word", config.vocab_size)
        self._positions = table("position", config.max_position_embeddings).float()
        self._positions += table("token_type", config.type_vocab_size)[0]
        self._first_position = first_position(config)

        self._program = program = backend.program(most_tokens)
        cache = backend.kv_cache(shape.attention.cache_spec, most_tokens // BLOCK_TOKENS + most_inputs)
        # A norm follows each sum here, so the sums are kept as they are, and normed by whatever reads them.
        norm = layer_norm(weights, "embeddings.LayerNorm", width, eps)
        for layer in (weights.under(f"encoder.layer.{index}") for index in range(config.num_hidden_layers)):
            qkv = layer.linear({f"attention.self.{n}": width for n in ("query", "key", "value")}, width, bias=True)
            out = layer.linear({"attention.output.dense": width}, width, bias=True)
            program.linear("sum", "qkv", backend.matrix(*qkv), norm=norm)
            program.attention("qkv", "attended", shape.attention, cache)
            program.linear("attended", "middle sum", backend.matrix(*out))
            program.add_normed("sum", "middle sum", norm)

            norm = layer_norm(layer, "attention.output.LayerNorm", width, eps)
            up = layer.linear({"intermediate.dense": inner}, width, bias=True)
            program.linear("middle sum", "expanded", backend.matrix(*up, shape.activation), norm=norm)
            program.linear("expanded", "sum", backend.matrix(*layer.linear({"output.dense": width}, inner, bias=True)))
            program.add_normed("middle sum", "sum", norm)
            norm = layer_norm(layer, "output.LayerNorm", width, eps)
        self._last_norm = place_norm(norm, backend.device)

    def __call__(self, inputs: Sequence[Sequence[int]]) -> Sequence[Tensor]:
        device, blocks = self._words.device, itertools.count()
        ids = torch.tensor([token_id for tokens in inputs for token_id in tokens], device=device)
        places = torch.tensor([place for tokens in inputs for place in self._places(tokens)], device=device)
        segments = [Segment(0, len(x), {None: list(itertools.islice(blocks, blocks_for(len(x))))}) for x in inputs]
        sums = self._program.run({"sum": self._words[ids] + self._positions[places]}, step_of(segments))
        return apply_norm(sums, self._last_norm).split([len(tokens) for tokens in inputs])

    def _places(self, tokens: Sequence[int]) -> Sequence[int]:
        first, padding = self._first_position, self._first_position - 1
        if padding not in tokens:
            return range(first, first + len(tokens))
        counted = itertools.count(first)
        return [padding if token_id == padding else next(counted) for token_id in tokens]
