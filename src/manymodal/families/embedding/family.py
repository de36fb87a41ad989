"""Texts or token ids in, one vector for each out."""

import itertools
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, cast

import transformers
from pydantic import TypeAdapter, ValidationError
from tokenizers import normalizers

from manymodal.core import limits
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.embedding import Embedded, EmbeddingOutput, EmbeddingPrompt, EmbeddingRequest
from manymodal.core.engine import Engine
from manymodal.core.errors import InputTooLong, InvalidRequest, LoadError, Unsupported
from manymodal.core.events import Usage
from manymodal.core.notices import Notice
from manymodal.core.options import Truncation
from manymodal.core.reply_size import EMBEDDING_FLOATS
from manymodal.core.sampling import Sampling
from manymodal.families.base import TRUNCATE_EMBEDDING_INPUTS, BaseFamily, Description, FamilyOptions
from manymodal.families.embedding.bert import first_position
from manymodal.families.embedding.own_ids import SEND_TEXT, why_not_own
from manymodal.families.embedding.recipe import check_modules, encoder_settings, read_recipe
from manymodal.tokenizing.cutting import cut
from manymodal.tokenizing.tokenizer import Tokenizer

# Heads for other tasks than embedding.
UNUSED_TENSORS = (r"(^|\.)pooler\.", r"^lm_head\.")

_NO_LIMIT = 1 << 24  # transformers writes a huge number where a tokenizer has none
_CONTEXT_IF_UNSTATED = 512


def _read_config(checkpoint: Checkpoint) -> Any:
    return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


def _truncates(options: FamilyOptions) -> bool:
    try:
        return TypeAdapter(bool).validate_python(options.model_options.get(TRUNCATE_EMBEDDING_INPUTS, False))
    except ValidationError:
        raise LoadError(f"Model option {TRUNCATE_EMBEDDING_INPUTS} must be true or false.") from None


class EmbeddingFamily(BaseFamily[EmbeddingRequest, EmbeddingPrompt, Embedded]):
    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        self.context_length, self.input_kinds, self.tasks = self.describe(checkpoint, options.max_model_len)
        self.tokenizer = Tokenizer.load(checkpoint)
        self.vocabulary = checkpoint.config.get("vocab_size") or len(self.tokenizer.pretrained)
        self.config = _read_config(checkpoint)
        self.recipe = recipe = read_recipe(checkpoint, self.config.get_text_config().hidden_size)
        backend = self.tokenizer.backend
        if not backend or any(backend.encode("a").type_ids):
            raise LoadError(f"Its tokenizer, {type(self.tokenizer.pretrained).__name__}, is not supported.")
        if recipe.lower_case:
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self._prompt_tokens = len(self.tokenizer.encode(recipe.prompt))
        self._truncation = Truncation(None, "right") if _truncates(options) else None

    @classmethod
    def describe(cls, checkpoint: Checkpoint, max_model_len: int | None) -> Description:
        """`max_model_len` can only lower the checkpoint's limit, since it may be meant for the chat models."""
        check_modules(checkpoint)
        config = _read_config(checkpoint).get_text_config()
        stated = encoder_settings(checkpoint).get("max_seq_length")
        stated = stated or checkpoint.read_json("tokenizer_config.json").get("model_max_length")
        positions = (getattr(config, "max_position_embeddings", None) or 0) - first_position(config)
        bounds = (int(bound) for bound in (stated, positions) if bound and 0 < bound < _NO_LIMIT)
        limit = min(bounds, default=_CONTEXT_IF_UNSTATED)
        return Description(min(limit, max_model_len or limit), ("text",), ("embedding",))

    def build_inputs(self, request: EmbeddingRequest) -> EmbeddingPrompt:
        self._check_vectors(request)
        is_text = isinstance(request.inputs[0], str)
        if is_text and (characters := sum(map(len, request.inputs))) > limits.PROMPT_CHARACTERS:
            reason = f"The inputs hold {characters:,} characters in all; the limit is {limits.PROMPT_CHARACTERS:,}."
            raise InvalidRequest(reason, "input")
        opening, closing = self.tokenizer.frame if request.add_special_tokens else ([], [])
        head = len(opening) + (self._prompt_tokens if is_text else 0)
        unpooled = 0
        if is_text and self.recipe.prompt and not self.recipe.pools_prompt:
            ids = self.tokenizer.encode(self.recipe.prompt, add_special_tokens=request.add_special_tokens)
            unpooled = len(ids) - (ids[-1] in self.tokenizer.special_ids)
        truncation = request.truncation or self._truncation
        kept = (truncation and truncation.tokens) or self.context_length
        kept = min(kept, self.context_length) if self._truncation else kept
        inputs, notices = [], []
        for index, given in enumerate(request.inputs):
            where = f"input[{index}]"
            if isinstance(given, str):
                is_cut_to_fit = truncation and kept <= self.context_length
                given = self._encoded(given, where, request.add_special_tokens, truncation if is_cut_to_fit else None)
            else:
                self._check_ids(given, where, must_be_framed=request.add_special_tokens)
            if truncation and len(given) > kept:
                given = cut(given, kept, truncation.side, head, len(closing))
                notices.append(Notice("truncated", where))
            if len(given) > self.context_length:
                raise self._too_long(str(len(given)), where)
            if len(given) <= unpooled:
                raise InvalidRequest(f"{where} has no tokens to embed.", "input")
            inputs.append(given)
        return EmbeddingPrompt(
            list(itertools.chain.from_iterable(inputs)),
            notices=tuple(notices),
            lengths=[len(ids) for ids in inputs],
            unpooled=unpooled,
            dimensions=request.dimensions,
            normalize=bool(request.normalize),
        )

    def build_generate_kwargs(self, request: EmbeddingRequest, prompt: EmbeddingPrompt) -> Sampling:
        return Sampling(max_tokens=0)

    async def build_streaming_iter(
        self, engine: Engine, prompt: EmbeddingPrompt, sampling: Sampling
    ) -> AsyncGenerator[Embedded, None]:
        async with aclosing(engine.generate(prompt, sampling)) as outputs:
            async for output in outputs:
                yield Embedded(cast(EmbeddingOutput, output).vectors, Usage(len(prompt.token_ids)))

    def _check_vectors(self, request: EmbeddingRequest) -> None:
        if (width := request.dimensions or self.recipe.width) > self.recipe.width:
            reason = f"dimensions is {request.dimensions}, but this model's vectors have only {self.recipe.width}."
            raise InvalidRequest(reason, "dimensions")
        if request.normalize is False and self.recipe.normalises:
            raise Unsupported("This model's own recipe normalises its vectors. Leave 'normalize' out.", "normalize")
        if request.as_decimals and (floats := width * len(request.inputs)) > EMBEDDING_FLOATS:
            raise InvalidRequest(
                f"The reply would hold {floats:,} floats; the limit is {EMBEDDING_FLOATS:,}. Send fewer inputs, or set "
                "encoding_format to base64.",
                "input",
            )

    def _encoded(self, text: str, where: str, add_special_tokens: bool, truncation: Truncation | None) -> list[int]:
        limit = self.context_length
        if truncation:
            text = self.tokenizer.enough_of(text, limit, from_end=truncation.side == "left")
        elif self.tokenizer.surely_exceeds([text], limit):
            raise self._too_long(f"more than {2 * limit}", where)
        ids = self.tokenizer.encode(self.recipe.prompt + text, add_special_tokens=add_special_tokens)
        if (highest := max(ids, default=0)) >= self.vocabulary:
            raise InvalidRequest(f"{where} holds token {highest}, for which this model has no embedding.", "input")
        return ids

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

    def _too_long(self, tokens: str, where: str) -> InputTooLong:
        advice = (
            "Split it into shorter pieces. To have it cut instead, set truncate_prompt_tokens to -1, or serve the "
            f"model with --model-option {TRUNCATE_EMBEDDING_INPUTS}=true."
        )
        return InputTooLong(self.context_length, tokens, where, advice)
