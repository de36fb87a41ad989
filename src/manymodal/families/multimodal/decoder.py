"""One of our own decoders, for the text side of a multimodal checkpoint in any layout that transformers reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from manymodal.backends.cache import CacheSpec
from manymodal.backends.ops import Backend
from manymodal.families.gemma3 import Gemma3
from manymodal.families.smollm3 import SmolLm3
from manymodal.layers.attention import SelfAttention
from manymodal.layers.decoder import Decoder
from manymodal.layers.llama import Llama
from manymodal.layers.model import Architecture, Model
from manymodal.layers.residual import Layer
from manymodal.layers.transformers_media.parts import CPU, Blueprint, decoder_of, name_of
from manymodal.layers.transformers_media.probe import MediaFindings
from manymodal.layers.transformers_media.tower import stored_path
from manymodal.layers.transformers_model.model import TransformersModel
from manymodal.layers.transformers_model.names import find_sources
from manymodal.weights.store import Weights


def _looking_ahead(layer: Layer) -> Layer:
    attention = layer.attention
    assert isinstance(attention, SelfAttention)
    return replace(layer, attention=replace(attention, spec=replace(attention.spec, bidirectional_media=True)))


class OwnDecoder(Architecture):
    def __init__(self, blueprint: Blueprint, findings: MediaFindings, context_length: int) -> None:
        self._blueprint, self._findings, config = blueprint, findings, blueprint.config.get_text_config()
        kind = next((kind for kind in (Gemma3, SmolLm3) if config.model_type in kind.model_types), Llama)
        self._text = kind(config, context_length, tied=False)

    def missing_feature(self) -> str | None:
        findings = self._findings
        if not findings.has_plain_decoder or max(findings.placeholders) >= self._text.config.vocab_size:
            return "what this model does around its decoder"
        if findings.bidirectional_windows not in (frozenset(), findings.windows):
            return "pictures whose tokens see each other in only some layers"
        return self._text.missing_feature()

    def cache_specs(self) -> Sequence[CacheSpec]:
        return self._text.cache_specs()

    def load(self, weights: Weights, backend: Backend) -> Model:
        module, text = self._blueprint.empty_module(CPU), self._text
        sources, head = find_sources(module, weights.stored), name_of(module, module.get_output_embeddings())
        body = stored_path(sources, name_of(module, decoder_of(module)), "norm.weight")
        stored: dict[str, Any] = {"bodies": (body,), "head": stored_path(sources, head, "weight")}
        is_tied = f"{head}.weight" in module.all_tied_weights_keys
        decoder = type(text)(text.config, text.context_length, **stored, tied=is_tied).load(weights, backend)
        if self._findings.bidirectional_windows:
            decoder.layers = [_looking_ahead(layer) for layer in decoder.layers]
        return decoder

    def token_embeddings(self, model: Model) -> Callable[[Tensor], Tensor]:
        """Of the loaded model, whether that is this decoder or transformers' layers."""
        if isinstance(model, TransformersModel):
            return model.module.module.get_input_embeddings()
        assert isinstance(model, Decoder)
        table, scale = model.embedding, self._text.embedding_scale()
        return lambda ids: (table.lookup(ids.flatten()) * scale).to(ids.device).view(*ids.shape, -1)
