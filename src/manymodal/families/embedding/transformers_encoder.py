"""Any text encoder that transformers has, for the architectures that our kernels lack."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.embedding import type_ids_of
from manymodal.core.errors import LoadError
from manymodal.families.embedding.encoder import Inputs
from manymodal.layers.pretrained import load_pretrained

# Heads for other tasks than embedding.
UNUSED_TENSORS = (r"(^|\.)pooler\.", r"^lm_head\.")

_SHORTEST_SHARE = 0.75  # of the longest input that it is padded to


class TransformersEncoder:
    unused_tensors: Sequence[str] = UNUSED_TENSORS

    def __init__(self, checkpoint: Checkpoint, config: Any, device: torch.device, dtype: torch.dtype) -> None:
        if getattr(config, "position_embedding_type", "absolute") != "absolute" and "bert" in config.model_type:
            raise LoadError(f"transformers cannot run {config.position_embedding_type} positions in this model.")
        kind = self._auto_class(config)
        self._model = load_pretrained(kind, checkpoint, unused=self.unused_tensors, dtype=dtype, device_map=device)
        self._model.config.use_cache = False
        self._padding = getattr(config, "pad_token_id", None) or 0
        self([[self._padding + 1]])  # a model that needs more than text fails now, rather than at every request

    def _auto_class(self, config: Any) -> Any:
        has_own_class = config.model_type in MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
        return transformers.AutoModelForTextEncoding if has_own_class else transformers.AutoModel

    def _takes_padding(self) -> bool:
        return True

    def __call__(self, inputs: Inputs) -> Sequence[Tensor]:
        groups: list[list[int]] = []
        for index in sorted(range(len(inputs)), key=lambda index: -len(inputs[index])):
            is_alike = groups and len(inputs[index]) >= _SHORTEST_SHARE * len(inputs[groups[-1][0]])
            if not (is_alike and self._takes_padding()):
                groups.append([])
            groups[-1].append(index)
        states: dict[int, Tensor] = {}
        for group in groups:
            states |= zip(group, self._padded([inputs[index] for index in group]), strict=True)
        return [states[index] for index in range(len(inputs))]

    @torch.inference_mode()
    def _padded(self, inputs: Inputs) -> list[Tensor]:
        def padded(rows: Inputs, filler: int = 0) -> Tensor:
            return torch.tensor(
                [[*row, *[filler] * (len(inputs[0]) - len(row))] for row in rows], device=self._model.device
            )

        tensors = {"input_ids": padded(inputs, self._padding), "attention_mask": padded([[1] * len(x) for x in inputs])}
        if any(map(any, types := list(map(type_ids_of, inputs)))):
            tensors["token_type_ids"] = padded(types)
        return self._states(inputs, tensors)

    def _states(self, inputs: Inputs, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        return [rows[: len(tokens)] for rows, tokens in zip(self._model(**tensors)[0], inputs, strict=True)]
