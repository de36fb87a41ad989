"""Any text encoder that transformers has, for the architectures that our kernels lack."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.families.embedding.family import UNUSED_TENSORS
from manymodal.layers.pretrained import load_pretrained

_SHORTEST_SHARE = 0.75  # of the longest input that it is padded to


class TransformersEncoder:
    def __init__(self, checkpoint: Checkpoint, config: Any, device: torch.device, dtype: torch.dtype) -> None:
        if getattr(config, "position_embedding_type", "absolute") != "absolute" and "bert" in config.model_type:
            raise LoadError(f"transformers cannot run {config.position_embedding_type} positions in this model.")
        has_own_class = config.model_type in MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
        kind = transformers.AutoModelForTextEncoding if has_own_class else transformers.AutoModel
        self._model = load_pretrained(kind, checkpoint, unused=UNUSED_TENSORS, dtype=dtype, device_map=device)
        self._model.config.use_cache = False
        self._padding = getattr(config, "pad_token_id", None) or 0
        self([[self._padding + 1]])  # a model that needs more than text fails now, rather than at every request

    def __call__(self, inputs: Sequence[Sequence[int]]) -> Sequence[Tensor]:
        groups: list[list[int]] = []
        for index in sorted(range(len(inputs)), key=lambda index: -len(inputs[index])):
            if not groups or len(inputs[index]) < _SHORTEST_SHARE * len(inputs[groups[-1][0]]):
                groups.append([])
            groups[-1].append(index)
        states: dict[int, Tensor] = {}
        for group in groups:
            states |= zip(group, self._padded([inputs[index] for index in group]), strict=True)
        return [states[index] for index in range(len(inputs))]

    @torch.inference_mode()
    def _padded(self, inputs: Sequence[Sequence[int]]) -> list[Tensor]:
        longest, device = len(inputs[0]), self._model.device
        ids = torch.tensor([[*tokens, *[self._padding] * (longest - len(tokens))] for tokens in inputs])
        mask = torch.arange(longest) < torch.tensor([len(tokens) for tokens in inputs])[:, None]
        hidden = self._model(input_ids=ids.to(device), attention_mask=mask.long().to(device))[0]
        return [rows[: len(tokens)] for rows, tokens in zip(hidden, inputs, strict=True)]
