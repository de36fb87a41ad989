"""Qwen2-Audio's encoder: Whisper's, run on only as much of the 30 s window as the clip fills."""

from typing import Any

from torch import Tensor

from manymodal.backends.ops import Backend
from manymodal.layers.audio_tower import WhisperTower
from manymodal.layers.vit import Projection
from manymodal.weights.store import Weights


def token_count(frames: int) -> int:
    return (frames + 1) // 2 // 2


class Qwen2AudioEncoder:
    def __init__(self, config: Any, weights: Weights, backend: Backend) -> None:
        audio, width = config.audio_config, config.text_config.hidden_size
        self._tower = WhisperTower(audio, weights.under("audio_tower"), backend)
        out = weights.linear({"multi_modal_projector.linear": width}, audio.d_model, bias=True)
        self._project = Projection(backend, (self._tower.final_norm, backend.matrix(*out)))

    def __call__(self, features: Tensor, frames: int) -> Tensor:
        """`features` is [mel bins, a whole window], of which the clip fills the first `frames`."""
        covered = features[:, : frames + 2].T  # the convolutions reach two frames into the silence
        hidden = self._tower(covered, (frames + 1) // 2)
        return self._project(hidden[: 2 * token_count(frames)].unflatten(0, (-1, 2)).mean(1))
