"""What embedding models and rerankers share: each runs texts through an encoder, and pools the states."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar, cast

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError
from tokenizers import normalizers

from manymodal.core import limits
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.embedding import EmbeddingOutput, EmbeddingPrompt
from manymodal.core.engine import Engine
from manymodal.core.errors import InputTooLong, InvalidRequest, LoadError
from manymodal.core.options import Truncation
from manymodal.core.sampling import Sampling
from manymodal.core.tasks import TaskRequest
from manymodal.families.base import TRUNCATE_EMBEDDING_INPUTS, BaseFamily, FamilyOptions
from manymodal.families.embedding.bert import ROBERTAS, BertEncoder, first_position
from manymodal.families.embedding.decoder import ARCHITECTURES, DecoderEncoder
from manymodal.families.embedding.encoder import PickToken, ProgramEncoder
from manymodal.families.embedding.modern_bert import ModernBertEncoder
from manymodal.families.embedding.own_code import restore_eos
from manymodal.families.embedding.pooling import Pooler
from manymodal.families.embedding.recipe import encoder_settings
from manymodal.families.embedding.transformers_encoder import TransformersEncoder
from manymodal.tokenizing.tokenizer import Tokenizer
from manymodal.weights.store import Weights

R = TypeVar("R", bound=TaskRequest)
E = TypeVar("E")

_ENCODERS: dict[str, type[ProgramEncoder]] = {
    **dict.fromkeys(("bert", *ROBERTAS), BertEncoder),
    "modernbert": ModernBertEncoder,
    **dict.fromkeys(ARCHITECTURES, DecoderEncoder),
}
_NO_LIMIT = 1 << 24  # transformers writes a huge number where a tokenizer has none
_CONTEXT_IF_UNSTATED = 512


def read_config(checkpoint: Checkpoint) -> Any:
    return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


def longest_input(checkpoint: Checkpoint, max_model_len: int | None) -> int:
    """`max_model_len` can only lower the checkpoint's limit, since it may be meant for the chat models."""
    config = read_config(checkpoint).get_text_config()
    stated = encoder_settings(checkpoint).get("max_seq_length")
    stated = stated or checkpoint.read_json("tokenizer_config.json").get("model_max_length")
    positions = (getattr(config, "max_position_embeddings", None) or 0) - first_position(config)
    bounds = (int(bound) for bound in (stated, positions) if bound and 0 < bound < _NO_LIMIT)
    limit = min(bounds, default=_CONTEXT_IF_UNSTATED)
    return min(limit, max_model_len or limit)


def check_characters(texts: Iterable[str], param: str) -> None:
    if (characters := sum(map(len, texts))) > limits.PROMPT_CHARACTERS:
        reason = f"The inputs hold {characters:,} characters in all; the limit is {limits.PROMPT_CHARACTERS:,}."
        raise InvalidRequest(reason, param)


def _truncates(options: FamilyOptions) -> bool:
    try:
        return TypeAdapter(bool).validate_python(options.model_options.get(TRUNCATE_EMBEDDING_INPUTS, False))
    except ValidationError:
        raise LoadError(f"Model option {TRUNCATE_EMBEDDING_INPUTS} must be true or false.") from None


class PoolingFamily(BaseFamily[R, EmbeddingPrompt, E]):
    width: int  # of an input's result
    normalises = False
    only_token: PickToken | None = None  # if the pooler reads no other

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        self.context_length, self.input_kinds, self.tasks = self.describe(checkpoint, options.max_model_len)
        self.tokenizer = Tokenizer.load(checkpoint)
        self.vocabulary = checkpoint.config.get("vocab_size") or len(self.tokenizer.pretrained)
        self.config = read_config(checkpoint)
        self._settings = encoder_settings(checkpoint)
        backend = self.tokenizer.backend
        if not backend or any(backend.encode("a").type_ids):
            raise LoadError(f"Its tokenizer, {type(self.tokenizer.pretrained).__name__}, is not supported.")
        if self._settings.get("do_lower_case"):
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        restore_eos(checkpoint, self.tokenizer)
        self._always_truncates = _truncates(options)

    def own_encoder(self, weights: Weights) -> type[ProgramEncoder] | str:
        """Or what our kernels lack."""
        if not (kind := _ENCODERS.get(self.config.model_type)):
            return f"the {self.config.model_type} architecture"
        lack = weights.unreadable or kind.missing_feature(self.config)
        return lack or ("these tensors' names" if kind.body_of(weights) is None else kind)

    @abstractmethod
    def load_pooler(self, weights: Weights, device: torch.device) -> Pooler:
        """For the states of our own encoder."""

    @abstractmethod
    def load_reference(self, device: torch.device, dtype: torch.dtype) -> tuple[TransformersEncoder, Pooler]: ...

    def build_generate_kwargs(self, request: R, prompt: EmbeddingPrompt) -> Sampling:
        return Sampling(max_tokens=0)

    async def _pooled(self, engine: Engine, prompt: EmbeddingPrompt, sampling: Sampling) -> NDArray[np.float32]:
        async with aclosing(engine.generate(prompt, sampling)) as outputs:
            (output,) = [output async for output in outputs]
        return cast(EmbeddingOutput, output).vectors

    def _cut_for(self, asked: Truncation | None) -> tuple[Truncation | None, int]:
        """The request's truncation or the operator's, and the tokens that it keeps."""
        truncation = asked or (Truncation(None, "right") if self._always_truncates else None)
        kept = (truncation and truncation.tokens) or self.context_length
        return truncation, min(kept, self.context_length) if self._always_truncates else kept

    def _check_vocabulary(self, ids: Sequence[int], where: str, param: str) -> None:
        if (highest := max(ids, default=0)) >= self.vocabulary:
            raise InvalidRequest(f"{where} holds token {highest}, for which this model has no embedding.", param)

    def _too_long(self, tokens: str, where: str, param: str) -> InputTooLong:
        advice = (
            "Split it into shorter pieces. To have it cut instead, set truncate_prompt_tokens to -1, or serve the "
            f"model with --model-option {TRUNCATE_EMBEDDING_INPUTS}=true."
        )
        error = InputTooLong(self.context_length, tokens, where, advice)
        error.param = param
        return error
