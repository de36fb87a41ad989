"""The gated delta net, against the plain one, which takes a token at a time."""

import math

import pytest
import torch

from manymodal.backends.cache import NO_STATE
from manymodal.backends.ops import DeltaNet, DeltaShape
from manymodal.backends.step import Segment, step_of
from manymodal.weights.weight import Weight
from tests.cuda.bare.twin import assert_close, gains, noise, twin, twin_programs
from tests.support.steps import in_a_layer

STATES = 7
# Each sequence's rows, and the states that it reads and writes. Some are shorter than the convolution, two read the
# same state, and one keeps none.
STEPS = [
    [(1, NO_STATE, 0), (41, NO_STATE, 1), (2, NO_STATE, NO_STATE)],
    [(9, 1, 2), (1, 0, 3), (4, 1, 4)],
    [(1, 2, 0), (1, 3, 1)],
]


def delta_net(shape, rate=1.0):
    heads = shape.value_heads
    filters = noise(shape.qkv_width, shape.taps) / 2
    return DeltaNet(shape, filters, rate * torch.rand(heads), noise(heads), gains(shape.value_size))


def step_with(sequences, **fields):
    return step_of([Segment(0, rows, {}, states=(read, written)) for rows, read, written in sequences], **fields)


def spoiled_states(backend, shape):
    return backend.state_cache(shape.cache_spec, STATES).fill_(math.nan)


def assert_same_states(ours, expected, dtype):
    assert ours.cpu().isnan().equal(expected.isnan())
    assert_close(ours.cpu().nan_to_num(), expected.nan_to_num(), dtype)


def check(backend, spec, steps, source=noise):
    shape, states = spec.shape, []

    def build(program, k):
        states.append(spoiled_states(k, shape))
        program.delta_net("qkvz", "ba", "out", spec, states[-1])

    compare = twin_programs(backend, build)
    for given in map(step_with, steps):
        rows = len(given.tokens)
        qkvz, ba = source(rows, shape.qkv_width + shape.value_width), 3 * noise(rows, 2 * shape.value_heads)
        compare({"qkvz": qkvz, "ba": ba}, given)
        assert_same_states(*states, backend.dtype)


def test_prefill_and_decode_carry_their_states(backend):
    check(backend, delta_net(DeltaShape(1, 2, 12, 20, 4)), STEPS)


@pytest.mark.parametrize("shape", [DeltaShape(2, 4, 8, 8, 2), DeltaShape(1, 1, 128, 72, 4)])
def test_other_shapes(bfloat16, shape):
    check(bfloat16, delta_net(shape, rate=30), [[(20, NO_STATE, 0)], [(1, 0, 1)]])


def test_one_token_repeated_is_solved_as_well_as_any(float32):
    spec = delta_net(DeltaShape(1, 1, 16, 16, 4), rate=1e-3)
    check(float32, spec, [[(48, NO_STATE, 0)]], lambda rows, width: noise(1, width).repeat(rows, 1))


def test_a_graph_carries_states_and_its_padding_writes_none(float32, monkeypatch):
    monkeypatch.setattr("manymodal.backends.cuda.graphs._BUCKETS", (3, 48))
    spec, states, programs = delta_net(shape := DeltaShape(1, 1, 8, 8, 4)), [], []
    table, qkvz, ba = Weight.of(noise(48, 6)), in_a_layer(noise(32, 6)), in_a_layer(noise(2, 6))
    for k in (float32, twin):
        states.append(spoiled_states(k, shape))
        programs.append(program := k.program(48))
        program.embed("x", k.matrix(table, role="exact"))
        program.linear("x", "qkvz", k.matrix(qkvz))
        program.linear("x", "ba", k.matrix(ba))
        program.delta_net("qkvz", "ba", "out", spec, states[-1])
        program.keep_logit_rows("out")
    assert float32.capture(programs[0], 48, 64)
    for sequences in STEPS:
        rows = range(sum(count for count, *_ in sequences))
        given = step_with(sequences, tokens=rows, logit_rows=rows)
        assert_close(*(program.run({}, given) for program in programs), torch.float32)
        assert_same_states(*states, torch.float32)
    float32.uses_triton, given = False, step_with([(1, 0, 5)], logit_rows=[0])
    assert_close(*(program.run({}, given) for program in programs), torch.float32)
