"""LoRA in the native products, against sums written out here and against the plain backend."""

import pytest
import torch

from manymodal.backends.ops import LowRank, Norm
from manymodal.backends.step import Segment, step_of
from manymodal.weights.weight import Weight
from tests.backends.test_quantized_products import coded
from tests.support.kernels import assert_close, native, noise, twin
from tests.support.steps import in_a_layer

INPUTS, OUTPUTS = 150, 140
# Each update's first output, outputs and rank. They start anywhere, overlap, and cross from a gate to its up half.
UPDATES = {
    1: [(0, 140, 16)],
    2: [(0, 70, 1), (70, 70, 7)],
    3: [(5, 3, 4), (33, 60, 33), (64, 76, 2)],
    900: [(139, 1, 8)],
}
UNKNOWN = 7
WEIGHTS = {
    "dense": lambda: in_a_layer(noise(OUTPUTS, INPUTS) / 8),
    "exact": lambda: Weight.of(noise(OUTPUTS, INPUTS) / 8, "layers.0.gate.weight"),
    "int8": lambda: in_a_layer(coded(OUTPUTS, INPUTS, 8, 128, "signed")),
    "fp8": lambda: in_a_layer(coded(OUTPUTS, INPUTS, 8, 128, "fp8")),
    "shuffled blocks": lambda: in_a_layer(coded(OUTPUTS, INPUTS, 4, 96, "zeros", "shuffled")),
    "mixed": lambda: Weight.fuse([in_a_layer(coded(50, INPUTS, 4, 32, "signed")), in_a_layer(noise(90, INPUTS) / 8)]),
}


def random_adapters(size=1.0):
    return {
        adapter: [LowRank(first, noise(rank, INPUTS) / 8, noise(count, rank) * size) for first, count, rank in updates]
        for adapter, updates in UPDATES.items()
    }


def adapt(matrix, adapters):
    for adapter, updates in adapters.items():
        matrix.set_adapter(adapter, updates)
    return matrix


def random_ids(rows):
    return torch.tensor([0, UNKNOWN, *UPDATES])[torch.randint(len(UPDATES) + 2, (rows,))]


@pytest.mark.parametrize("format", WEIGHTS)
def test_each_row_gets_its_own_adapters_update_whatever_its_neighbours(backend, format):
    adapters, x, ids = random_adapters(64 if format == "fp8" else 1), torch.randn(110, INPUTS), random_ids(110)
    matrix = adapt(backend.matrix(WEIGHTS[format](), noise(OUTPUTS)), adapters)
    expected = (base := matrix.apply(x)).clone()
    for row, adapter in enumerate(ids.tolist()):
        for first, down, up in adapters.get(adapter, ()):
            expected[row, first : first + len(up)] += up @ (down @ x[row])
    assert_close(whole := matrix.apply_adapted(x, ids), expected, torch.float32)
    assert whole[ids == 0].equal(base[ids == 0]) and (whole - base).norm() > base.norm() / 20
    for rows, backend.kernels.threads in [(1, 1), (1, 5), (2, 2), (7, 3), (25, 2)]:
        for first in range(0, 4 * rows, rows):
            assert matrix.apply_adapted(x[first:][:rows], ids[first:][:rows]).equal(whole[first:][:rows])


@pytest.mark.parametrize("activation", ["swiglu", "geglu_erf", "gelu"])
def test_a_program_applies_adapters_that_come_and_go(backend, activation):
    """Before the activation, with a norm and a residual sum, over an MLP's slabs, and to the rows that need logits."""
    inner = OUTPUTS if activation == "gelu" else OUTPUTS // 2
    up, down, head = noise(OUTPUTS, INPUTS) / 8, noise(INPUTS, inner) / 8, noise(OUTPUTS, INPUTS) / 8
    norm, programs, matrices = Norm(noise(INPUTS), 1e-5, noise(INPUTS)), [], []
    for k in (backend, twin):
        ups, downs, heads = k.matrix(in_a_layer(up), None, activation), *map(k.matrix, map(in_a_layer, (down, head)))
        (program := k.program(1100)).mlp("x", "x", ups, downs, norm=norm, accumulate=True)
        program.keep_logit_rows("x")
        program.linear("x", "y", heads)
        programs.append(program)
        matrices.append((ups, downs, heads))
    extents = [(1, 2), (3, 0), (500, 1), (1, 900), (20, 3), (1, UNKNOWN), (2, 2)]
    step = step_of([Segment(0, rows, {}, adapter=id) for rows, id in extents], logit_rows=range(527, -1, -1))
    given = {"x": noise(528, INPUTS)}
    base = programs[0].run(given, step).clone()
    for _ in range(2):
        adapters, for_down = random_adapters(1 / 4), {3: [LowRank(0, noise(5, inner) / 8, noise(INPUTS, 5))]}
        for own in matrices:
            for matrix, factors in zip(own, (adapters, for_down, adapters), strict=True):
                adapt(matrix, factors)
        ours, plain = (program.run(given, step) for program in programs)
        assert_close(ours, plain, backend.dtype)
        assert (ours - base).norm() > base.norm() / 4
    for matrix in matrices[0]:
        adapt(matrix, dict.fromkeys(UPDATES, ()))
    assert programs[0].run(given, step).equal(base)


@pytest.mark.parametrize("format", ["dense", "mixed"])
@pytest.mark.parametrize(
    ("first", "down", "up"),
    [(0, (4, 149), (8, 4)), (0, (4, 150), (8, 5)), (133, (4, 150), (8, 4)), (-1, (4, 150), (8, 4))],
)
def test_factors_that_do_not_fit_are_refused(instruction_set, format, first, down, up):
    matrix = native.CpuBackend(instruction_set, torch.float32).matrix(WEIGHTS[format]())
    with pytest.raises(ValueError, match="do not fit"):
        matrix.set_adapter(1, [LowRank(first, noise(*down), noise(*up))])
