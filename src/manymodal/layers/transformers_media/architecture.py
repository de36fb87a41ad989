"""A multimodal module without its towers, as a decoder on transformers' layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from manymodal.backends.ops import Attention
from manymodal.core.checkpoint import Checkpoint
from manymodal.layers.transformers_media.parts import Blueprint, decoder_of
from manymodal.layers.transformers_media.probe import MediaFindings
from manymodal.layers.transformers_model.architecture import TransformersArchitecture
from manymodal.layers.transformers_model.module import put_media_rows


class TextSide(TransformersArchitecture):
    """What the module does around its decoder is kept, such as Gemma 4's inputs for each layer."""

    def __init__(self, checkpoint: Checkpoint, context_length: int, blueprint: Blueprint, media: MediaFindings) -> None:
        super().__init__(checkpoint, context_length)
        self._blueprint, self._media = blueprint, media

    def empty_module(self, device: torch.device) -> Any:
        module = self._blueprint.empty_module(device, "eager")
        for tower in self._media.towers:
            module.set_submodule(tower, torch.nn.Identity())
        decoder_of(module).register_forward_pre_hook(put_media_rows, with_kwargs=True)
        return module

    def attention_specs(self) -> Sequence[Attention]:
        windows = self._media.bidirectional_windows
        return [replace(spec, bidirectional_media=spec.window in windows) for spec in super().attention_specs()]
