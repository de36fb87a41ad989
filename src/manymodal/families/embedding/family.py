"""Texts or token ids in, one vector for each out."""

import itertools
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, cast

import transformers
from tokenizers import normalizers

from manymodal.core import limits
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.embedding import Embedded, EmbeddingOutput, EmbeddingPrompt, EmbeddingRequest
from manymodal.core.engine import Engine
from manymodal.core.errors import InputTooLong, InvalidRequest, LoadError
from manymodal.core.events import Usage
from manymodal.core.sampling import Sampling
from manymodal.families.base import BaseFamily, Description, FamilyOptions
from manymodal.families.embedding.bert import first_position
from manymodal.families.embedding.recipe import check_modules, encoder_settings, read_recipe
from manymodal.tokenizing.tokenizer import Tokenizer

# Heads for other tasks than embedding.
UNUSED_TENSORS = (r"(^|\.)pooler\.", r"^lm_head\.")

_NO_LIMIT = 1 << 24  # transformers writes a huge number where a tokenizer has none
_CONTEXT_IF_UNSTATED = 512


def _read_config(checkpoint: Checkpoint) -> Any:
    return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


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
        self._unpooled = 0
        if recipe.prompt and not recipe.pools_prompt:
            ids = self.tokenizer.encode(recipe.prompt, add_special_tokens=True)
            self._unpooled = len(ids) - (ids[-1] in self.tokenizer.special_ids)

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
        if (request.dimensions or 0) > self.recipe.width:
            reason = f"dimensions is {request.dimensions}, but this model's vectors have only {self.recipe.width}."
            raise InvalidRequest(reason, "dimensions")
        is_text = isinstance(request.inputs[0], str)
        if is_text and (characters := sum(map(len, request.inputs))) > limits.PROMPT_CHARACTERS:
            reason = f"The inputs hold {characters:,} characters in all; the limit is {limits.PROMPT_CHARACTERS:,}."
            raise InvalidRequest(reason, "input")
        unpooled = self._unpooled if is_text else 0
        inputs = [self._ids(given, f"input[{index}]", unpooled) for index, given in enumerate(request.inputs)]
        return EmbeddingPrompt(
            list(itertools.chain.from_iterable(inputs)),
            lengths=[len(ids) for ids in inputs],
            unpooled=unpooled,
            dimensions=request.dimensions,
        )

    def build_generate_kwargs(self, request: EmbeddingRequest, prompt: EmbeddingPrompt) -> Sampling:
        return Sampling(max_tokens=0)

    async def build_streaming_iter(
        self, engine: Engine, prompt: EmbeddingPrompt, sampling: Sampling
    ) -> AsyncGenerator[Embedded, None]:
        async with aclosing(engine.generate(prompt, sampling)) as outputs:
            async for output in outputs:
                yield Embedded(cast(EmbeddingOutput, output).vectors, Usage(len(prompt.token_ids)))

    def _ids(self, given: str | Sequence[int], where: str, unpooled: int) -> Sequence[int]:
        limit = self.context_length
        if isinstance(given, str):
            if self.tokenizer.surely_exceeds([given], limit):
                raise InputTooLong(limit, f"more than {2 * limit}", where)
            given = self.tokenizer.encode(self.recipe.prompt + given, add_special_tokens=True)
            if (highest := max(given, default=0)) >= self.vocabulary:
                raise InvalidRequest(f"{where} holds token {highest}, for which this model has no embedding.", "input")
        elif (stray := next((i for i in given if not 0 <= i < self.vocabulary), None)) is not None:
            raise InvalidRequest(
                f"{where}: token id {stray} is outside 0 to {self.vocabulary - 1}. Ids must come from this model's "
                "own tokenizer. With LangChain, set check_embedding_ctx_length=False, so that it sends text.",
                "input",
            )
        if len(given) > limit:
            raise InputTooLong(limit, str(len(given)), where)
        if len(given) <= unpooled:
            raise InvalidRequest(f"{where} has no tokens to embed.", "input")
        return given
