"""Queries and documents in, one score for each pair out."""

import itertools
import logging
from collections.abc import AsyncGenerator, Sequence

import torch
from transformers.models.auto import modeling_auto

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.embedding import EmbeddingPrompt, type_ids_of
from manymodal.core.engine import Engine
from manymodal.core.errors import InvalidRequest, LoadError
from manymodal.core.events import Usage
from manymodal.core.notices import Notice
from manymodal.core.rerank import Scored, ScoreRequest
from manymodal.core.sampling import Sampling
from manymodal.families.base import Description, FamilyOptions
from manymodal.families.embedding.decoder import DecoderEncoder
from manymodal.families.embedding.encoder import ProgramEncoder, last_token
from manymodal.families.embedding.own_code import check_own_code
from manymodal.families.embedding.pooling import ACTIVATIONS, Pooler
from manymodal.families.embedding.recipe import (
    check_modules,
    check_settings,
    default_prompt,
    extras_of,
    read_recipe,
    takes_messages,
)
from manymodal.families.embedding.template import InputTemplate
from manymodal.families.embedding.text_model import PoolingFamily, check_characters, longest_input
from manymodal.families.embedding.transformers_encoder import TransformersEncoder
from manymodal.families.rerank.heads import classified_token, load_classifier, load_token_head
from manymodal.families.rerank.pairs import (
    Concatenation,
    PairFormat,
    Piece,
    ScoreTemplate,
    TokenizerPair,
    longest_first,
)
from manymodal.families.rerank.recipe import FROM_TOKENS, own_activation, score_tokens, scorer_of
from manymodal.families.rerank.transformers_scorer import TransformersClassifier, TransformersTokenScorer
from manymodal.weights.store import Weights

log = logging.getLogger(__name__)

_AUTO_CLASSES = {
    "classifier": ("AutoModelForSequenceClassification", modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    "tokens": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "pooling": ("AutoModel", modeling_auto.MODEL_MAPPING_NAMES),
}


class RerankFamily(PoolingFamily[ScoreRequest, Scored]):
    width = 1
    takes_given_template = True

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        self._scorer, self._activation = scorer_of(checkpoint), own_activation(checkpoint)
        if self._scorer == "pooling":
            self._recipe = read_recipe(checkpoint, self.config.get_text_config().hidden_size)
            if self._recipe.width != 1 or not self._recipe.pools_prompt:
                raise LoadError("A reranker's modules must pool every token of a pair, and end in one score.")
            self.only_token = self._recipe.only_token
        elif self._scorer == "tokens":
            check_settings(checkpoint, "text-generation", "logits")
            self._tokens, self.only_token = score_tokens(checkpoint, self.tokenizer), last_token
        else:
            check_settings(checkpoint, "sequence-classification", "logits")
            self.only_token = classified_token(self.config)
        self._format = self._pair_format()

    @classmethod
    def describe(cls, checkpoint: Checkpoint, max_model_len: int | None) -> Description:
        scorer = scorer_of(checkpoint)
        assert scorer
        check_modules(checkpoint, pools=scorer == "pooling")
        check_own_code(checkpoint, *_AUTO_CLASSES[scorer])
        return Description(longest_input(checkpoint, max_model_len), ("text",), ("rerank", "score"))

    def _pair_format(self) -> PairFormat:
        """A template is used if the operator gave it, sentence-transformers would use it, or it names the roles."""
        checkpoint, tokenizer, prompt = self.checkpoint, self.tokenizer, default_prompt(self.checkpoint)
        template = InputTemplate(checkpoint, tokenizer, self._settings, ["query", "document"])
        is_saved, is_vllms = takes_messages(self._settings), FROM_TOKENS in checkpoint.config
        is_given = checkpoint.has_given_template
        if (is_saved or is_given) and not template.shows_every_role:
            raise LoadError("Its chat template must show two messages, with the roles query and document.")
        if is_saved or is_given:
            return ScoreTemplate(tokenizer, prompt, template, framed=not is_saved)
        is_for_pairs = "query" in template.source and "document" in template.source
        if template.shows_every_role and not checkpoint.modules and (is_for_pairs or not is_vllms):
            return ScoreTemplate(tokenizer, prompt, template, framed=False)
        if self._scorer == "tokens":
            log.warning("A reranker has no score template, so clients must write its prompt. See --chat-template.")
        takes_prompts = any((extras_of(checkpoint).get("prompts") or {}).values())
        if not checkpoint.config.get("use_sep_token", not is_vllms):
            return Concatenation(tokenizer, prompt, takes_prompts=takes_prompts)
        has_types = getattr(self.config, "type_vocab_size", 2) > 1
        return TokenizerPair(tokenizer, prompt, takes_prompts=takes_prompts, has_types=has_types)

    def own_encoder(self, weights: Weights) -> type[ProgramEncoder] | str:
        kind = super().own_encoder(weights)
        is_headless = self._scorer == "tokens" and not isinstance(kind, str) and kind is not DecoderEncoder
        return f"{self.config.model_type} as a language model" if is_headless else kind

    def load_pooler(self, weights: Weights, device: torch.device) -> Pooler:
        if self._scorer == "pooling":
            return self._recipe.load_pooler(device)
        if self._scorer == "tokens":
            return load_token_head(self.config, weights, self._tokens, device)
        return load_classifier(self.config, weights, device)

    def load_reference(self, device: torch.device, dtype: torch.dtype) -> tuple[TransformersEncoder, Pooler]:
        given = self.checkpoint, self.config, device, dtype
        if self._scorer == "pooling":
            return TransformersEncoder(*given), self._recipe.load_pooler(device)
        is_classifier = self._scorer == "classifier"
        model = TransformersClassifier(*given) if is_classifier else TransformersTokenScorer(*given, self._tokens)
        return model, Pooler(["mean"], [])

    def build_inputs(self, request: ScoreRequest) -> EmbeddingPrompt:
        count, prefix = len(request.documents) // len(request.queries), self._format.query_prefix(request)
        repeated = [request.instruction or "", str(request.template_variables)] * len(request.documents)
        check_characters([*[*request.queries] * count, *request.documents, *repeated], request.fields[1])
        queries = [
            (where, self._piece(prefix + text, request.max_tokens_per_query, request, where, request.fields[0]))
            for where, text in zip(request.query_places, request.queries, strict=True)
        ]
        inputs, notices = [], []
        for (query_place, query), where, text in zip(
            queries * count, request.document_places, request.documents, strict=True
        ):
            document = self._piece(text, request.max_tokens_per_doc, request, where, request.fields[1])
            ids, *pieces = self._fitted(query, document, request)
            if len(ids) > self.context_length:
                raise self._too_long(str(len(ids)), f"{where} with the query", request.fields[1])
            if not ids:
                raise InvalidRequest(f"{where} and the query have no tokens to score.", request.fields[1])
            inputs.append(ids)
            notices += [Notice("truncated", at) for at, x in zip((query_place, where), pieces, strict=True) if x.is_cut]
        return EmbeddingPrompt(
            list(itertools.chain.from_iterable(inputs)),
            notices=tuple(dict.fromkeys(notices)),
            lengths=[len(ids) for ids in inputs],
            type_ids=list(itertools.chain.from_iterable(map(type_ids_of, inputs))),
            activation={"own": self._activation, "none": "Identity", "sigmoid": "Sigmoid"}[request.activation],
        )

    async def build_streaming_iter(
        self, engine: Engine, prompt: EmbeddingPrompt, sampling: Sampling
    ) -> AsyncGenerator[Scored, None]:
        logits = torch.from_numpy(await self._pooled(engine, prompt, sampling))[:, 0]
        # In float64, so that the best few do not all round to 1.
        yield Scored(ACTIVATIONS[prompt.activation](logits.double()).tolist(), Usage(len(prompt.token_ids)))

    def _piece(self, text: str, most: int | None, request: ScoreRequest, where: str, param: str) -> Piece:
        (truncation, kept), limit = self._cut_for(request.truncation), self.context_length
        if min(kept if truncation else limit + 1, most or limit + 1) <= limit:
            text = self.tokenizer.enough_of(text, limit, from_end=request.side == "left")
        elif self.tokenizer.surely_exceeds([text], limit):
            raise self._too_long(f"more than {2 * limit}", where, param)
        self._check_vocabulary(ids := self.tokenizer.encode(text), where, param)
        return Piece(text, ids, len(ids), request.side).at_most(most)

    def _fitted(self, query: Piece, document: Piece, request: ScoreRequest) -> tuple[Sequence[int], Piece, Piece]:
        """Only the two texts are cut. In a template their tokens may merge with its own, so it can take two tries."""
        (truncation, kept), ids = self._cut_for(request.truncation), self._format.join(query, document, request)
        while truncation and len(ids) > kept:
            if (room := query.kept + document.kept - (len(ids) - kept)) < 2:
                reason = f"{kept} tokens leave no room for a query and a document beside those that the model adds."
                raise InvalidRequest(reason, "truncate_prompt_tokens")
            query, document = longest_first(query, document, room)
            ids = self._format.join(query, document, request)
        return ids, query, document
