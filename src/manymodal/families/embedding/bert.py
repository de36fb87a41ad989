"""BERT and RoBERTa on our kernels."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from manymodal.backends.ops import Norm, Program
from manymodal.backends.step import Step
from manymodal.core.embedding import type_ids_of
from manymodal.families.embedding.encoder import Inputs, ProgramEncoder, first_token
from manymodal.families.embedding.first_token import FirstTokenAttention
from manymodal.layers.norm import layer_norm
from manymodal.layers.residual import HIDDEN
from manymodal.layers.vit import ACTIVATIONS, LayerShape, missing_activation
from manymodal.weights.store import Weights

ROBERTAS = ("roberta", "xlm-roberta", "camembert")


def first_position(config: Any) -> int:
    """These models number their positions from just above the padding token's id."""
    return config.pad_token_id + 1 if config.model_type in (*ROBERTAS, "mpnet") else 0


class BertEncoder(ProgramEncoder):
    prefixes = ("bert", "roberta")
    marker = "embeddings.LayerNorm.weight"
    _last_layer: tuple[FirstTokenAttention, Program] | None = None  # if it runs for the first tokens alone

    @classmethod
    def missing_feature(cls, config: Any) -> str | None:
        if config.is_decoder or getattr(config, "position_embedding_type", "absolute") != "absolute":
            return "causal attention or relative positions in BERT"
        return missing_activation(config.hidden_act)

    def _build(self, weights: Weights) -> Norm:
        config, backend, program = self._config, self._backend, self._program
        width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        shape = LayerShape(width, inner, config.num_attention_heads, eps, ACTIVATIONS[config.hidden_act])
        self._words = self._table(weights, "embeddings.word_embeddings", config.vocab_size)
        self._positions = self._table(weights, "embeddings.position_embeddings", config.max_position_embeddings).float()
        self._types = self._table(weights, "embeddings.token_type_embeddings", config.type_vocab_size).float()
        # It launches a few operations for each input, which would cost a GPU more than it saves.
        has_shortcut = self._only is first_token and backend.device.type == "cpu"

        # A norm follows each sum here, so the sums are kept as they are, and normed by whatever reads them.
        norm = layer_norm(weights, "embeddings.LayerNorm", width, eps)
        for index in range(config.num_hidden_layers):
            layer = weights.under(f"encoder.layer.{index}")
            if index and index == config.num_hidden_layers - 1 and has_shortcut:
                program = backend.program(self._most_inputs)
                attention = FirstTokenAttention(shape.attention, norm, layer.under("attention.self"), backend)
                self._last_layer = attention, program
            else:
                qkv = layer.linear({f"attention.self.{n}": width for n in ("query", "key", "value")}, width, bias=True)
                program.linear(HIDDEN, "qkv", backend.matrix(*qkv), norm=norm)
                program.attention("qkv", "attended", shape.attention, self._cache_for(shape.attention))
            out = layer.linear({"attention.output.dense": width}, width, bias=True)
            program.linear("attended", "middle sum", backend.matrix(*out))
            program.add_normed(HIDDEN, "middle sum", norm)
            if not self._last_layer:
                self._after_attention(index, "middle sum")

            norm = layer_norm(layer, "attention.output.LayerNorm", width, eps)
            up = layer.linear({"intermediate.dense": inner}, width, bias=True)
            program.linear("middle sum", "expanded", backend.matrix(*up, shape.activation), norm=norm)
            program.linear("expanded", HIDDEN, backend.matrix(*layer.linear({"output.dense": width}, inner, bias=True)))
            program.add_normed("middle sum", HIDDEN, norm)
            norm = layer_norm(layer, "output.LayerNorm", width, eps)
        return norm

    def _run(self, embedded: Tensor, step: Step) -> Tensor:
        sums = super()._run(embedded, step)
        if not self._last_layer:
            return sums
        attention, rest = self._last_layer
        return rest.run({HIDDEN: sums[step.logit_rows], "attended": attention(sums, step.lengths.tolist())})

    def _embed(self, ids: Tensor, inputs: Inputs) -> Tensor:
        places, types = (
            torch.tensor([*itertools.chain.from_iterable(map(each, inputs))], device=ids.device)
            for each in (self._places, type_ids_of)
        )
        return self._words[ids] + (self._positions[places] + self._types[types])

    def _places(self, tokens: Sequence[int]) -> Sequence[int]:
        first = first_position(self._config)
        if (padding := first - 1) not in tokens:
            return range(first, first + len(tokens))
        counted = itertools.count(first)
        return [padding if token_id == padding else next(counted) for token_id in tokens]
