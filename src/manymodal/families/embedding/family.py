"""Texts or token ids in, one vector for each out. Two texts are scored by their vectors' cosine."""

import itertools
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

import numpy as np
import torch
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.embedding import Embedded, EmbeddingPrompt, EmbeddingRequest
from manymodal.core.engine import Engine
from manymodal.core.errors import InvalidRequest, LoadError, Unsupported
from manymodal.core.events import Usage
from manymodal.core.notices import Notice
from manymodal.core.options import Truncation
from manymodal.core.reply_size import EMBEDDING_FLOATS
from manymodal.core.rerank import Scored, ScoreRequest
from manymodal.core.sampling import Sampling
from manymodal.families.base import Description, FamilyOptions
from manymodal.families.embedding.own_code import check_own_code
from manymodal.families.embedding.own_ids import SEND_TEXT, why_not_own
from manymodal.families.embedding.pooling import Pooler
from manymodal.families.embedding.recipe import check_modules, read_recipe, takes_messages
from manymodal.families.embedding.template import InputTemplate
from manymodal.families.embedding.text_model import PoolingFamily, check_characters, longest_input
from manymodal.families.embedding.transformers_encoder import TransformersEncoder
from manymodal.tokenizing.cutting import cut
from manymodal.weights.store import Weights


def _shared_start(one: Sequence[int], other: Sequence[int]) -> int:
    return next((place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)


class EmbeddingFamily(PoolingFamily[EmbeddingRequest | ScoreRequest, Embedded | Scored]):
    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        self.recipe = recipe = read_recipe(checkpoint, self.config.get_text_config().hidden_size)
        self.width, self.normalises, self.only_token = recipe.width, recipe.normalises, recipe.only_token
        self._template = None
        if takes_messages(self._settings):
            self._template = InputTemplate(checkpoint, self.tokenizer, self._settings, ["user"])
            if not self._template.shows_every_role:
                raise LoadError("Its inputs are to go through a chat template, but it has none that shows them.")

    @classmethod
    def describe(cls, checkpoint: Checkpoint, max_model_len: int | None) -> Description:
        check_modules(checkpoint)
        check_own_code(checkpoint, "AutoModel", MODEL_MAPPING_NAMES)
        return Description(longest_input(checkpoint, max_model_len), ("text",), ("embedding", "score"))

    def load_pooler(self, weights: Weights, device: torch.device) -> Pooler:
        return self.recipe.load_pooler(device)

    def load_reference(self, device: torch.device, dtype: torch.dtype) -> tuple[TransformersEncoder, Pooler]:
        return TransformersEncoder(self.checkpoint, self.config, device, dtype), self.recipe.load_pooler(device)

    def build_inputs(self, request: EmbeddingRequest | ScoreRequest) -> EmbeddingPrompt:
        if isinstance(request, EmbeddingRequest):
            self._check_vectors(request)
            return self._prompt_for(request, [f"input[{index}]" for index in range(len(request.inputs))], "input")
        if option := next(iter(request.options_for_rerankers()), None):
            raise Unsupported(f"This is an embedding model, and only a reranker honours '{option}'.", option)
        queries = self._one_side(request, request.queries, request.query_places, 0, request.max_tokens_per_query)
        documents = self._one_side(request, request.documents, request.document_places, 1, request.max_tokens_per_doc)
        return replace(
            queries,
            token_ids=[*queries.token_ids, *documents.token_ids],
            notices=(*queries.notices, *documents.notices),
            lengths=[*queries.lengths, *documents.lengths],
            queries=len(request.queries),
        )

    def _one_side(
        self, request: ScoreRequest, texts: Sequence[str], places: Sequence[str], field: int, most: int | None
    ) -> EmbeddingPrompt:
        """`most` counts a text's own tokens."""
        truncation, kept = self._cut_for(request.truncation)
        if most and (framed := most + sum(self._frame(is_text=True, framed=True))) <= kept:
            truncation = Truncation(framed, request.side)
        return self._prompt_for(
            EmbeddingRequest(texts, None, truncation, normalize=True), places, request.fields[field]
        )

    async def build_streaming_iter(
        self, engine: Engine, prompt: EmbeddingPrompt, sampling: Sampling
    ) -> AsyncGenerator[Embedded | Scored, None]:
        vectors, usage = await self._pooled(engine, prompt, sampling), Usage(len(prompt.token_ids))
        if count := prompt.queries:
            yield Scored(np.sum(vectors[:count] * vectors[count:], axis=1).tolist(), usage)
        else:
            yield Embedded(vectors, usage)

    def _prompt_for(self, request: EmbeddingRequest, places: Sequence[str], param: str) -> EmbeddingPrompt:
        is_text, framed = isinstance(request.inputs[0], str), request.add_special_tokens
        check_characters((given for given in request.inputs if isinstance(given, str)), param)
        head, tail = self._frame(is_text, framed)
        unpooled = 0
        if is_text and self.recipe.prompt and not self.recipe.pools_prompt and not self._template:
            ids = self._ids_of("", framed)
            unpooled = len(ids) - (ids[-1] in self.tokenizer.special_ids)
        truncation, kept = self._cut_for(request.truncation)
        inputs, notices = [], []
        for where, given in zip(places, request.inputs, strict=True):
            if isinstance(given, str):
                to_fit = truncation if kept <= self.context_length else None
                given = self._ids_of(self._enough_of(given, to_fit, where, param), framed)
                self._check_vocabulary(given, where, param)
            else:
                self._check_ids(given, where, must_be_framed=framed)
            if truncation and len(given) > kept:
                given = cut(given, kept, truncation.side, head, tail)
                notices.append(Notice("truncated", where))
            if len(given) > self.context_length:
                raise self._too_long(str(len(given)), where, param)
            if len(given) <= unpooled:
                raise InvalidRequest(f"{where} has no tokens to embed.", param)
            inputs.append(given)
        return EmbeddingPrompt(
            list(itertools.chain.from_iterable(inputs)),
            notices=tuple(notices),
            lengths=[len(ids) for ids in inputs],
            unpooled=unpooled,
            dimensions=request.dimensions,
            normalize=bool(request.normalize),
        )

    def _check_vectors(self, request: EmbeddingRequest) -> None:
        if (width := request.dimensions or self.width) > self.width:
            reason = f"dimensions is {request.dimensions}, but this model's vectors have only {self.width}."
            raise InvalidRequest(reason, "dimensions")
        if request.normalize is False and self.normalises:
            raise Unsupported("This model's own recipe normalises its vectors. Leave 'normalize' out.", "normalize")
        if request.as_decimals and (floats := width * len(request.inputs)) > EMBEDDING_FLOATS:
            raise InvalidRequest(
                f"The reply would hold {floats:,} floats; the limit is {EMBEDDING_FLOATS:,}. Send fewer inputs, or set "
                "encoding_format to base64.",
                "input",
            )

    def _ids_of(self, text: str, framed: bool) -> list[int]:
        prompt = self.recipe.prompt
        if self._template and framed:
            return self._template.encode([*([("system", prompt)] if prompt else []), ("user", text)])
        return self.tokenizer.encode(prompt + text, add_special_tokens=framed)

    def _frame(self, is_text: bool, framed: bool) -> tuple[int, int]:
        """The tokens at an input's start and at its end that a cut must keep."""
        if self._template and is_text and framed:
            one, other = self._ids_of("0", framed), self._ids_of("a b", framed)
            return _shared_start(one, other), _shared_start(one[::-1], other[::-1])
        opening, closing = self.tokenizer.frame if framed else ([], [])
        return len(opening) + (len(self.tokenizer.encode(self.recipe.prompt)) if is_text else 0), len(closing)

    def _enough_of(self, text: str, truncation: Truncation | None, where: str, param: str) -> str:
        limit = self.context_length
        if truncation:
            return self.tokenizer.enough_of(text, limit, from_end=truncation.side == "left")
        if self.tokenizer.surely_exceeds([text], limit):
            raise self._too_long(f"more than {2 * limit}", where, param)
        return text

    def _check_ids(self, ids: Sequence[int], where: str, *, must_be_framed: bool) -> None:
        if (stray := next((i for i in ids if not 0 <= i < self.vocabulary), None)) is not None:
            raise InvalidRequest(
                f"{where}: token id {stray} is outside 0 to {self.vocabulary - 1}. Ids must come from this model's "
                f"own tokenizer. {SEND_TEXT}",
                "input",
            )
        if must_be_framed and (doubt := why_not_own(ids, self.tokenizer)):
            raise InvalidRequest(
                f"{where} is token ids, but {doubt}. {SEND_TEXT} If they are this model's own, and are meant as they "
                "are, set add_special_tokens to false.",
                "input",
            )
