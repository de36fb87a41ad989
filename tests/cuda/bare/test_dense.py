"""Norms, residual sums and activations, against plain PyTorch, on awkward shapes."""

import pytest
import torch

from manymodal.backends.step import MediaRows
from manymodal.weights.weight import Weight
from tests.cuda.bare.twin import gains, noise, twin, twin_programs
from tests.support.steps import in_a_layer, step

ACTIVATIONS = ["swiglu", "geglu", "geglu_erf", "gelu", "gelu_tanh", "quick_gelu"]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("rows", "outputs"), [(37, 70), (2, 4202)])
def test_activations(backend, activation, rows, outputs):
    weight, bias = in_a_layer(noise(outputs, 33) / 4), noise(outputs)
    compare = twin_programs(backend, lambda program, k: program.linear("x", "y", k.matrix(weight, bias, activation)))
    compare({"x": noise(rows, 33)})


def test_a_sigmoid_gate(backend):
    def build(program, k):
        program.columns("wide", "gate", 3, 2103)
        program.sigmoid_gate("gate", "x")

    twin_programs(backend, build)({"wide": 4 * noise(3, 2110), "x": noise(3, 2100)})


def test_each_part_of_the_media_goes_to_its_rows(backend):
    table, mix = Weight.of(noise(9, 20)), in_a_layer(noise(20, 20) / 4)

    def build(program, k):
        program.embed("x", k.matrix(table, role="exact"))
        for part in (1, 2):
            program.linear("x", "x", k.matrix(mix), accumulate=True)
            program.add_media("x", part)

    compare = twin_programs(backend, build)
    for media in [], [MediaRows(1, noise(2, 60)), MediaRows(5, noise(3, 60).to(backend.dtype))]:
        compare({}, step((0, 8, [0]), tokens=range(8), media=media))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_survive_huge_inputs(float32, activation):
    x, results = torch.tensor([[-1e4], [-90.0], [0.0], [90.0], [1e4]]), []
    for k in (float32, twin):
        (program := k.program(5)).linear("x", "y", k.matrix(in_a_layer(torch.ones(2, 1)), None, activation))
        results.append(program.run({"x": x}).cpu())
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("centred", [False, True], ids=["rms", "layer"])
@pytest.mark.parametrize(("rows", "width"), [(67, 33), (3, 2500)])
def test_sums_and_norms_in_each_order(backend, centred, rows, width):
    first, second, third = (gains(width, centred=centred) for _ in range(3))
    up, down = in_a_layer(noise(24, width) / 32), in_a_layer(noise(width, 12) / 4)

    def build(program, k):
        program.linear("x", "wide", k.matrix(up), norm=first)
        program.columns("wide", "inner", 5, 17)
        program.linear("inner", "x", k.matrix(down), accumulate=True)
        program.linear("x", "wide", k.matrix(up), norm=first)  # with the sum, and not from the first norm's result
        program.columns("wide", "inner", 0, 12)
        program.linear("inner", "branch", k.matrix(down))
        program.add_normed("branch", "x", second)
        program.linear("inner", "x", k.matrix(down), accumulate=True)
        program.add_normed("x", "y", third)

    given = {"x": noise(rows, width) + 1, "y": noise(rows, width)}
    before = {name: x.clone() for name, x in given.items()}
    twin_programs(backend, build)(given)
    assert all(given[name].equal(before[name]) for name in given)


@pytest.mark.parametrize("name", ["model.layers.0.mlp.gate.weight", "lm_head.weight"])
def test_logits_are_not_rounded_to_16_bits(bfloat16, name):
    weight = Weight.of(torch.tensor([[1.0, 2**-12]] * 8), name)
    matrix = bfloat16.matrix(weight, role="head" if "head" in name else None)
    (program := bfloat16.program(1)).linear("x", "y", matrix)
    assert program.run({"x": torch.ones(1, 2)}).tolist() == [[1 + 2**-12] * 8]


@pytest.mark.parametrize("logit_rows", [[], [4, 0, 2]])
def test_only_the_logit_rows_go_on(float32, logit_rows):
    table, head = Weight.of(noise(9, 20)), Weight.of(noise(7, 20))
    (program := float32.program(5)).embed("x", float32.matrix(table, role="exact"), 2.0)
    program.keep_logit_rows("x")
    program.linear("x", "y", float32.matrix(head, role="head"))
    logits = program.run({}, step((0, 5, [0]), tokens=[8, 1, 2, 3, 4], logit_rows=logit_rows)).cpu()
    expected = (2 * table.read()[[8, 1, 2, 3, 4]] @ head.read().T)[logit_rows]
    assert len(logits) == len(logit_rows)
    torch.testing.assert_close(logits.flatten(), expected.flatten())
