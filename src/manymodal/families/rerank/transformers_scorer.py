"""Any reranker that transformers has, for the architectures that our kernels lack. An input's state is its score."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from manymodal.core.checkpoint import Checkpoint
from manymodal.families.embedding.encoder import Inputs
from manymodal.families.embedding.transformers_encoder import TransformersEncoder


class TransformersClassifier(TransformersEncoder):
    unused_tensors = ()

    def _auto_class(self, config: Any) -> Any:
        return transformers.AutoModelForSequenceClassification

    def _takes_padding(self) -> bool:
        """The others find their last token by the padding's id, which may be unstated or be in the text."""
        config = self._model.config
        return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.is_encoder_decoder

    def _states(self, inputs: Inputs, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        return list(self._model(**tensors).logits[:, None])


class TransformersTokenScorer(TransformersEncoder):
    unused_tensors = ()

    def __init__(
        self, checkpoint: Checkpoint, config: Any, device: torch.device, dtype: torch.dtype, tokens: Mapping[int, float]
    ) -> None:
        self._tokens = tokens
        super().__init__(checkpoint, config, device, dtype)

    def _auto_class(self, config: Any) -> Any:
        return transformers.AutoModelForCausalLM

    def _takes_padding(self) -> bool:
        return False

    def _states(self, inputs: Inputs, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        keeps_fewer = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        logits = self._model(**tensors, **({"logits_to_keep": 1} if keeps_fewer else {})).logits[:, -1].float()
        return [logits[:, [*self._tokens]] @ logits.new_tensor([*self._tokens.values()])[:, None]]
