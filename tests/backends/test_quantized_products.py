"""The products of quantized weights on each instruction set, in every form that `Quantized` has."""

import math

import pytest
import torch

from manymodal.backends.cpu.packing import bytes_per_weight
from manymodal.backends.ops import Norm
from manymodal.backends.plain.norms import apply_norm
from manymodal.weights.quantized import SUPERBLOCK, Quantized
from manymodal.weights.weight import Weight
from tests.support.kernels import native, noise, twin
from tests.support.steps import in_a_layer

LEVELS = (-128, -90, -61, -40, -25, -13, -5, 0, 1, 7, 16, 30, 49, 70, 99, 127)


@pytest.fixture
def cpu(instruction_set):
    backend = native.CpuBackend(instruction_set, torch.bfloat16)
    backend.kernels.threads = 2
    return backend


def coded(outputs, inputs, bits, size, *traits, dtype=torch.float16):
    size, fields = size or inputs, {}
    groups = (outputs, math.ceil(inputs / size))
    spans = (outputs, math.ceil(inputs / SUPERBLOCK)) if "two levels" in traits else groups
    codes = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8)
    if "signed" in traits:
        codes = (codes - (1 << bits - 1)).view(torch.int8)
    if "fp8" in traits:
        codes = codes.where(codes & 127 != 127, 0).view(torch.float8_e4m3fn)  # those would be NaNs
    if "zeros" in traits:
        fields["zeros"] = torch.randint(1 << bits, groups, dtype=torch.uint8)
    if "offsets" in traits:
        fields["offsets"] = (torch.randn(spans) / 16).to(dtype)
    if "two levels" in traits:
        names = ["scale_codes", "offset_codes"][: 1 + ("offsets" in traits)]
        fields |= {name: torch.randint(-128, 128, groups, dtype=torch.int8) for name in names}
    if "shuffled" in traits:
        fields["input_order"] = torch.randperm(inputs)
    scales = (torch.rand(spans) - 0.3) / (1 << bits)
    return Quantized(codes, scales.to(dtype), size, bits=bits, levels=LEVELS if "levels" in traits else None, **fields)


FORMS = [
    (2, 16, "offsets", "two levels"),
    (2, 64, "zeros"),
    (3, 16, "signed", "two levels"),
    (4, 32, "signed"),
    (4, 32, "offsets", "two levels"),
    (4, 96, "zeros", "shuffled"),
    (4, 0, "zeros"),
    (4, 32, "levels"),
    (4, 32, "levels", "two levels"),
    (5, 32, "signed"),
    (5, 32, "offsets"),
    (6, 16, "signed", "two levels"),
    (6, 32, "offsets", "two levels"),
    (8, 32, "signed"),
    (8, 128, "signed"),
    (8, 128, "zeros"),
    (8, 64, "signed", "shuffled"),
    (8, 128, "fp8"),
    (8, 0, "fp8"),
]
each_form = pytest.mark.parametrize("form", FORMS, ids=str)


def whole_in_int8(rows, weight):
    """Activations that lose nothing: each 32 that are multiplied together are integers up to 127, times a scale."""
    x = torch.randint(-127, 128, (rows, inputs := weight.shape[1])).float()
    x[:, ::32] = -127
    x *= (2.0 ** torch.randint(-12, -4, (rows, inputs)))[:, torch.arange(inputs) // 32]
    return x if weight.input_order is None else x[:, weight.input_order.argsort()]


def assert_same_product(ours, expected, matrix):
    """The int8 format rounds activations to int16 by runs of 128, which does lose a little."""
    tolerance = 2**-12 if matrix.weights.format == "int8" else 1e-5
    assert (ours - expected).abs().max() <= tolerance * expected.abs().max()


@each_form
@pytest.mark.parametrize(
    ("shape", "activation", "dtype"),
    [((2, 3), "none", torch.float16), ((70, 333), "swiglu", torch.bfloat16), ((34, 1120), "none", torch.float32)],
    ids=str,
)
def test_it_is_the_plain_product_and_ignores_its_neighbours(cpu, form, shape, activation, dtype):
    weight, bias = coded(*shape, *form, dtype=dtype), noise(shape[0])
    rows, meant = cpu.matrix(in_a_layer(weight)).lookup(torch.arange(shape[0])), weight.dequantize()
    assert (rows - meant).abs().max() <= 2**-22 * meant.abs().max()
    ours, plain = (k.matrix(in_a_layer(weight), bias, activation) for k in (cpu, twin))
    assert ours.weights.format in ("blocks", "int8", "fp8")
    assert_same_product(whole := ours.apply(x := whole_in_int8(107, weight)), plain.apply(x), ours)
    for rows in (*range(1, 10), 25):
        assert ours.apply(x[-rows:]).equal(whole[-rows:])


@each_form
def test_the_largest_sums_do_not_overflow_and_nans_are_not_lost(cpu, form):
    weight = coded(2, 1024, *form)
    codes, ranks = weight.codes.view(torch.uint8), weight.codes.float().flatten().argsort()
    codes[:] = codes.flatten()[ranks[[0, -1]], None]  # a row of the lowest, and one of the highest
    x = torch.tensor([[1.0], [-1.0], [0.0], [1.0], [1.0], [1.0]]).repeat(1, 1024)
    x[3, 7], x[4, 1023], x[5, 130] = math.nan, math.inf, -math.inf
    y = (matrix := cpu.matrix(in_a_layer(weight))).apply(x)
    assert_same_product(y[:3], x[:3] @ weight.dequantize().T, matrix)
    assert not y[3:].isfinite().any()


@each_form
def test_its_size_is_what_its_coding_foretold(cpu, form):
    weight = coded(64, 1536, *form)
    foretold = bytes_per_weight(weight.coding, 1536) * 64 * 1536
    assert 0.96 * foretold <= cpu.matrix(in_a_layer(weight)).weights.memory.nbytes <= foretold + 64


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("centred", [False, True])
def test_normed_activations_are_rounded_to_a_254th_of_their_peak(cpu, shuffled, centred):
    x, norm = noise(9, 100) + 1, Norm(noise(100), 1e-5, noise(100) if centred else None)
    order = torch.randperm(100) if shuffled else torch.arange(100)
    codes = torch.eye(100, dtype=torch.uint8)
    identity = Quantized(codes, torch.ones(100, 4), 32, None, order if shuffled else None, bits=4)
    (program := cpu.program(9)).linear("x", "y", cpu.matrix(in_a_layer(identity)), norm=norm)
    for ours, exact in zip(program.run({"x": x}).split(32, 1), apply_norm(x, norm)[:, order].split(32, 1), strict=True):
        assert ((ours - exact).abs() <= exact.abs().amax(1, keepdim=True) / 253).all()


def test_each_part_of_a_fused_matrix_keeps_its_own_format(cpu):
    parts = [coded(rows, 300, *FORMS[form]) for rows, form in ((40, 4), (9, 4), (21, 11))]
    weight, bias, x = Weight.fuse([*map(in_a_layer, parts)]), noise(70), whole_in_int8(5, parts[0])
    matrix, expected = cpu.matrix(weight, bias), x @ weight.dequantize().T + bias
    assert [(part.outputs, part.weights.blocks.bits) for part in matrix.parts] == [(49, 4), (21, 6)]
    (program := cpu.program(5)).linear("x", "y", matrix)
    for ours in (matrix.apply(x), program.run({"x": x})):
        assert_same_product(ours, expected, matrix.parts[0])


def test_experts_may_differ_in_their_codes(cpu):
    experts = [coded(40, 300, *FORMS[form]) for form in (4, 9, 11, 13)]
    x, chosen = whole_in_int8(30, experts[0]), torch.randint(4, (30, 2))
    ours, plain = (k.stack([*map(in_a_layer, experts)], "swiglu") for k in (cpu, twin))
    assert_same_product(ours.apply(x, chosen), plain.apply(x, chosen), ours.matrices[0])


@each_form
@pytest.mark.parametrize("columns", [(0, 100), (384, 700), (512, 700), (7, 90)], ids=str)
def test_columns_mean_what_they_did(form, columns):
    weight = in_a_layer(coded(3, 700, *form))
    assert weight.columns(*columns).dequantize().equal(weight.dequantize()[:, slice(*columns)])
