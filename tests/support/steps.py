"""Weights and steps for running a backend with no model."""

from manymodal.backends.step import Segment, step_of
from manymodal.weights.weight import Weight


def in_a_layer(values):
    return Weight.of(values, "model.layers.0.up.weight")


def step(*segments, window=None, **fields):
    """Each segment is its past tokens, its rows and its blocks."""
    return step_of([Segment(past, rows, {window: blocks}) for past, rows, blocks in segments], **fields)
