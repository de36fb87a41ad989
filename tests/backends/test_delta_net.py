"""The native gated delta net against the plain one, by outputs, since each lays out a state in its own way."""

import math

import pytest
import torch

from manymodal.backends.cache import NO_STATE
from manymodal.backends.ops import DeltaNet, DeltaShape, Norm
from manymodal.backends.step import Segment, step_of
from tests.support.kernels import assert_close, native, noise, twin

SHAPES = [
    DeltaShape(1, 1, 3, 5, 1),
    DeltaShape(2, 6, 20, 40, 3),
    DeltaShape(1, 3, 7, 64, 2),
    DeltaShape(1, 2, 128, 128, 4),
]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


@pytest.fixture
def cpu(instruction_set):
    """The delta net is float32 in either dtype."""
    backend = native.CpuBackend(instruction_set, torch.bfloat16)
    backend.kernels.threads = 2
    return backend


def net(shape):
    heads, norm = shape.value_heads, Norm(noise(shape.value_size), 1e-6)
    return DeltaNet(shape, noise(shape.qkv_width, shape.taps), torch.rand(heads) / 2, noise(heads), norm)


def inputs(shape, rows):
    return torch.randn(rows, shape.qkv_width + shape.value_width + 2 * shape.value_heads)


def runner(backend, spec):
    """Its function takes each sequence's rows, the state that it reads and the one that it writes."""
    states = backend.state_cache(spec.shape.cache_spec, 6).fill_(math.nan)
    (program := backend.program(64)).delta_net("source", "gates", "out", spec, states)

    def run(*sequences):
        source, gates = torch.cat([x for x, _, _ in sequences]).tensor_split([-2 * spec.shape.value_heads], dim=1)
        step = step_of([Segment(0, len(x), {}, states=(read, written)) for x, read, written in sequences])
        return program.run({"source": source, "gates": gates}, step).clone()

    return run


@each_shape
def test_it_is_the_plain_delta_net_over_several_steps(cpu, shape):
    spec = net(shape)
    ours, plain = runner(cpu, spec), runner(twin, spec)
    for sequences in [
        [(1, NO_STATE, 0), (19, NO_STATE, 1), (2, NO_STATE, NO_STATE)],
        [(1, 0, 2), (1, 1, 3), (5, 1, 4), (3, 1, NO_STATE)],
        [(2, 2, 0), (1, 4, 5), (7, 3, 1)],
        [(1, 0, 2), (1, 5, 3), (1, 1, 4)],
    ]:
        given = [(inputs(shape, rows), read, written) for rows, read, written in sequences]
        assert_close(ours(*given), plain(*given), torch.float32)


def test_it_survives_extreme_gates(cpu):
    spec, x = net(shape := SHAPES[1]), inputs(shape, 30)
    x[::3, -2 * shape.value_heads :] *= 1000
    assert_close(*(runner(k, spec)((x, NO_STATE, 0)) for k in (cpu, twin)), torch.float32)


@each_shape
def test_chunks_neighbours_threads_and_a_repeated_step_change_no_bit(cpu, shape):
    run, x, poisoned = runner(cpu, net(shape)), inputs(shape, 42), inputs(shape, 2) * math.nan
    whole = run((x, NO_STATE, NO_STATE))
    for size, cpu.kernels.threads in [(1, 1), (2, 3), (21, 2)]:
        state, parts = NO_STATE, []
        for index, chunk in enumerate(x.split(size)):
            run((chunk, state, index % 2))
            parts.append(run((poisoned, 5, 4), (chunk, state, state := index % 2))[2:])
        assert torch.cat(parts).equal(whole)


@pytest.mark.parametrize("states", [(6, 0), (0, 6), (-2, 0), (1, 1)])
def test_a_bad_state_is_an_error_and_not_a_stray_write(cpu, states):
    with pytest.raises(ValueError, match="a state"):
        runner(cpu, net(SHAPES[0]))((inputs(SHAPES[0], 1), *states))
