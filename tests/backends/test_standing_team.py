"""The threads that stay awake, and read ahead, between the products of a transformers module."""

import pytest

from manymodal.backends.ops import Norm
from tests.support.kernels import noise
from tests.support.steps import in_a_layer


def eager_layers(backend):
    """A forward pass of products and norms with PyTorch between them, as a transformers module makes one."""
    matrices = [backend.matrix(in_a_layer(noise(200, 200) / 14)) for _ in range(30)]
    norm, given = Norm(noise(200), 1e-5), noise(5, 200)

    def forward():
        x = given
        for matrix in matrices:
            x = x + matrix.apply(backend.rms_norm(x, norm))
        return x

    return forward


def test_a_standing_team_gives_the_same_bits(backend):
    forward = eager_layers(backend)
    expected = forward()
    for backend.kernels.threads in (1, 2, 5):
        assert backend.run_eagerly(5, forward).equal(expected)
        assert backend.run_eagerly(5, lambda: backend.run_eagerly(5, forward)).equal(expected)


def test_an_error_dismisses_a_standing_team_and_reaches_the_caller(backend):
    forward = eager_layers(backend)
    expected = forward()
    with pytest.raises(IndexError):
        backend.run_eagerly(5, lambda: forward()[5])
    assert forward().equal(expected)
    assert backend.run_eagerly(5, forward).equal(expected)
