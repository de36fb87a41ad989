"""Reads norms' weights."""

from manymodal.backends.ops import Norm
from manymodal.weights.store import Weights


def rms_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    return Norm(weights.tensor(f"{name}.weight", width), eps)


def zero_centred(stored: Norm) -> Norm:
    """For a model that stores each weight less 1."""
    return Norm(1 + stored.weight.float(), stored.eps)


def layer_norm(weights: Weights, name: str, width: int, eps: float) -> Norm:
    return Norm(weights.tensor(f"{name}.weight", width), eps, weights.tensor(f"{name}.bias", width))
