"""AVX2 multiplies bfloat16 weights as int16. That has to be more exact than bfloat16's own product."""

import math

import pytest
import torch

from tests.support.steps import in_a_layer

native = pytest.importorskip("manymodal.backends.cpu.backend")
pytestmark = pytest.mark.skipif("avx2" not in native.instruction_sets(), reason="this processor has no AVX2")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def product(x, weight, threads=2, stored_as="int16"):
    backend = native.CpuBackend("avx2", torch.bfloat16)
    backend.kernels.threads = threads
    matrix = backend.matrix(in_a_layer(weight))
    assert matrix.weights.format == stored_as
    (program := backend.program(len(x))).linear("x", "y", matrix)
    return program.run({"x": x}).clone()


def sizes(*shape, spread):
    return (torch.randn(*shape) * spread).exp()


def normal(x, weight):
    return x, weight


def huge_activations(x, weight):
    x[:, ::97] *= 1e4
    return x, weight


def huge_activations_with_tiny_weights(x, weight):
    x[:, ::29] *= 1e6
    weight[:, ::29] /= 1e6
    return x, weight


def huge_activations_with_no_weights(x, weight):
    x[:, 5], weight[:, 5] = 1e9, 0
    return x, weight


def inputs_of_all_sizes(x, weight):
    return x * sizes(x.shape[1], spread=3), weight * sizes(x.shape[1], spread=3)


def rows_of_all_sizes(x, weight):
    return x * sizes(len(x), 1, spread=15), weight * sizes(len(weight), 1, spread=3)


def heavy_tails(x, weight):
    return x * sizes(*x.shape, spread=1), weight * sizes(*weight.shape, spread=1)


@pytest.mark.parametrize(("inputs", "outputs"), [(33, 70), (129, 194), (1000, 97), (9000, 64)])
@pytest.mark.parametrize(
    "shaped",
    [
        normal,
        huge_activations,
        huge_activations_with_tiny_weights,
        huge_activations_with_no_weights,
        inputs_of_all_sizes,
        rows_of_all_sizes,
        heavy_tails,
    ],
)
def test_every_row_has_under_a_quarter_of_bfloat16s_error(shaped, inputs, outputs):
    x, weight = shaped(torch.randn(31, inputs), torch.randn(outputs, inputs))
    weight = weight.bfloat16()
    exact = x.double() @ weight.double().T
    in_bfloat16 = (x.bfloat16().double() @ weight.double().T).bfloat16()
    ours, theirs = ((y - exact).norm(dim=1) for y in (product(x, weight), in_bfloat16))
    assert (ours < theirs / 4).all()


@pytest.mark.parametrize("lone", [1e-7, 1])
@pytest.mark.parametrize(("outputs", "stored_as"), [(16, "int16"), (4096, "floats")])
def test_a_lone_weight_among_zeros_costs_no_output_its_digits(lone, outputs, stored_as):
    x, weight = torch.randn(31, 300), torch.randn(outputs, 300)
    weight[:, 5], weight[7, 5] = 0, lone
    exact = x.double() @ weight.bfloat16().double().T
    assert ((product(x, weight, stored_as=stored_as) - exact).norm(dim=0) < exact.norm(dim=0) * 2**-10).all()


@pytest.mark.parametrize("filled", [1, 2, 3, 4, 5, 127, 128, 1000])
def test_sums_do_not_overflow_when_activations_line_up_with_weights(filled):
    weight = torch.zeros(256, 1000)
    weight[:, :filled] = torch.linspace(1, 2, 256)[:, None] * torch.randn(filled).sign()
    weight = weight.bfloat16().float()
    x = torch.cat([weight[:2], -weight[:2] * 1e30, weight[:1] * 0])
    torch.testing.assert_close(product(x, weight), x @ weight.T, rtol=2e-4, atol=0)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_what_is_not_a_number_spoils_its_own_row_or_column_and_no_other(poison):
    x, weight = torch.randn(7, 300), torch.randn(40, 300).bfloat16().float()
    expected = x @ weight.T
    x[3, 299], expected[3] = poison, math.nan
    torch.testing.assert_close(product(x, weight), expected, rtol=0, atol=0.02, equal_nan=True)
    weight[17, 130] = poison
    spoiled = ~product(x[:3], weight, stored_as="floats").isfinite()
    assert spoiled.equal((torch.arange(40) == 17).repeat(3, 1))


def test_weights_read_back_exactly_but_for_the_smallest():
    weight = (torch.randn(77, 1001) * sizes(1001, spread=3)).bfloat16().float()
    typical = weight.abs().mean(0)
    stored = native.CpuBackend("avx2", torch.bfloat16).matrix(in_a_layer(weight)).lookup(torch.arange(77))
    assert (stored == weight)[weight.abs() > typical / 8].all()
    assert ((stored - weight).abs() <= typical * 2**-11).all()


def test_the_result_depends_on_neither_threads_nor_neighbours():
    x, weight = heavy_tails(torch.randn(61, 700), torch.randn(90, 700))
    whole = product(x, weight)
    for rows, threads in [(1, 1), (2, 3), (7, 2), (26, 5)]:
        assert product(x[-rows:], weight, threads).equal(whole[-rows:])
