"""Every instruction set that this machine can run, against plain PyTorch, on awkward shapes."""

import math
import random
from dataclasses import replace

import pytest
import torch

from manymodal.backends.ops import GATED, NO_TOKEN, Draw, Norm, Routing
from manymodal.backends.step import MediaRows
from manymodal.weights.weight import Weight
from tests.support.kernels import as_kept, assert_close, native, noise, twin
from tests.support.steps import in_a_layer, step


@pytest.mark.parametrize("activation", ["none", "swiglu", "geglu", "geglu_erf", "gelu", "gelu_tanh", "quick_gelu"])
@pytest.mark.parametrize("norm_kind", [None, "rms", "layer"])
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 2), (33, 70), (250, 194), (960, 64)])
def test_linear(backend, activation, norm_kind, inputs, outputs):
    weight, bias = noise(outputs, inputs) / 4, noise(outputs) if outputs % 4 else None
    norm = norm_kind and Norm(noise(inputs), 1e-5, noise(inputs) if norm_kind == "layer" else None)
    programs = [k.program(41) for k in (backend, twin)]
    for program, k in zip(programs, (backend, twin), strict=True):
        program.linear("x", "y", k.matrix(in_a_layer(weight), bias, activation), norm=norm, accumulate=inputs > 3)
    for rows in (*range(1, 15), 25, 41):
        given = {
            "x": noise(rows, inputs) + 1,
            "y": noise(rows, outputs // 2 if activation in GATED else outputs),
        }
        assert_close(*(program.run(given) for program in programs), backend.dtype)


def test_linear_over_several_bands_of_rows(backend):
    weight, x = noise(70, 33), noise(803, 33)
    (program := backend.program(len(x))).linear("x", "y", backend.matrix(in_a_layer(weight)))
    assert_close(program.run({"x": x}), x @ weight.T, backend.dtype)


@pytest.mark.parametrize(("target", "accumulate"), [("x", True), ("y", False)])
def test_an_mlp_in_slabs_of_rows_gives_just_what_its_two_products_do(backend, target, accumulate):
    up, down = backend.matrix(in_a_layer(noise(70, 33)), None, "swiglu"), backend.matrix(in_a_layer(noise(33, 35)))
    norm, slabs, whole = Norm(noise(33), 1e-5), backend.program(1100), backend.program(1100)
    slabs.mlp("x", target, up, down, norm=norm, accumulate=accumulate)
    whole.linear("x", "inner", up, norm=norm)
    whole.linear("inner", target, down, accumulate=accumulate)
    for rows in (1, 512, 513, 1100):
        given = {"x": noise(rows, 33)}
        assert slabs.run(given).equal(whole.run(given))


@pytest.fixture
def int8(instruction_set):
    if as_kept("int8", instruction_set) != "int8":
        pytest.skip("with VNNI, int8 weights are multiplied as blocks")
    backend = native.CpuBackend(instruction_set, torch.bfloat16, "int8")
    backend.kernels.threads = 2
    return backend


def as_stored(backend, weight):
    return backend.matrix(in_a_layer(weight)).lookup(torch.arange(len(weight)))


@pytest.mark.parametrize("activation", ["none", "swiglu", "geglu"])
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 2), (33, 70), (129, 194), (400, 34), (960, 64)])
def test_int8_linear_is_the_plain_product_of_the_rounded_weights(int8, activation, inputs, outputs):
    weight, bias, norm = noise(outputs, inputs), noise(outputs), Norm(noise(inputs), 1e-5)
    weight[:, 128:] /= 8
    weight[1, :128] = 0
    rounded = as_stored(int8, weight)
    for run, rounded_run in zip(weight.split(128, 1), rounded.split(128, 1), strict=True):
        assert ((run - rounded_run).abs() <= run.abs().amax(1, keepdim=True) / 253).all()
    (ours := int8.program(41)).linear("x", "y", int8.matrix(in_a_layer(weight), bias, activation), norm=norm)
    (plain := twin.program(41)).linear("x", "y", twin.matrix(in_a_layer(rounded), bias, activation), norm=norm)
    x = noise(41, inputs)
    assert_close(whole := ours.run({"x": x}).clone(), plain.run({"x": x}), torch.int8)
    for rows in (*range(1, 15), 25):
        assert ours.run({"x": x[-rows:]}).equal(whole[-rows:])


def test_int8_sums_do_not_overflow_and_nans_are_not_lost(int8):
    (program := int8.program(6)).linear("x", "y", int8.matrix(in_a_layer(torch.ones(1, 4096))))
    x = torch.tensor([[1.0], [-1e30], [0.0], [1.0], [1.0], [1.0]]).repeat(1, 4096)
    x[3, 7], x[4, 4095], x[5, 130] = math.nan, math.inf, -math.inf
    y = program.run({"x": x})[:, 0]
    assert y[:3].tolist() == pytest.approx([4096, -4096e30, 0], rel=1e-5)
    assert y[3:].isnan().all()


def test_activations_survive_huge_inputs(backend):
    x = torch.tensor([[-1e4], [-90.0], [0.0], [90.0], [1e4]]).bfloat16().float()
    for activation in ("swiglu", "geglu", "geglu_erf", "gelu", "gelu_tanh", "quick_gelu"):
        results = []
        for k in (backend, twin):
            (program := k.program(5)).linear("x", "y", k.matrix(in_a_layer(torch.ones(2, 1)), None, activation))
            results.append(program.run({"x": x}))
        torch.testing.assert_close(*results)


def test_products_outside_a_program(backend):
    weights, x = noise(5, 70, 33), noise(29, 40)[:, :33]
    chosen = torch.stack([torch.randperm(5)[:3] for _ in x])
    chosen[:, 0] = 4  # more rows than one tile
    for k in (backend, twin):
        matrix, stack = k.matrix(in_a_layer(weights[0])), k.stack([*map(in_a_layer, weights)])
        assert_close(matrix.apply(x), x @ weights[0].T, backend.dtype)
        expected = torch.einsum("ri,rcoi->rco", x, weights[chosen]).flatten(0, 1)
        assert_close(stack.apply(x, chosen), expected, backend.dtype)
        assert (matrix.apply(x[:0]).shape, stack.apply(x[:0], chosen[:0]).shape) == ((0, 70), (0, 70))
    with pytest.raises(ValueError, match="outside the stack"):
        backend.stack([*map(in_a_layer, weights)]).apply(x, chosen + 1)


@pytest.mark.parametrize("width", [16, 37, 96])
def test_rms_norm_outside_a_program(backend, width):
    x, norm = noise(1, 3, 5, width).transpose(1, 2), Norm(noise(width), 1e-2)
    assert_close(backend.rms_norm(x, norm), twin.rms_norm(x, norm), torch.float32)


def test_a_program_covers_embedding_to_the_rows_that_need_logits(backend):
    table, head, picture = noise(30, 20), noise(7, 20), noise(2, 20)
    given = replace(step((0, 5, [0]), tokens=[3, 0, 0, 29, 3], logit_rows=[4, 2, 3]), media=[MediaRows(1, picture)])
    for k in (backend, twin):
        (program := k.program(5)).embed("x", k.matrix(in_a_layer(table), role="exact"), scale=2)
        program.keep_logit_rows("x")
        program.linear("x", "y", k.matrix(in_a_layer(head)))
        expected = torch.stack([2 * table[3], picture[1], 2 * table[29]]) @ head.T
        assert_close(program.run({}, given), expected, backend.dtype)
        assert len(program.run({}, step((0, 5, [0])))) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_later_parts_of_media_are_added_to_their_rows(backend, dtype):
    table, first, second = noise(9, 21), noise(2, 3, 21), noise(1, 3, 21)
    media = [MediaRows(1, first.flatten(1).to(dtype)), MediaRows(4, second.flatten(1).to(dtype))]
    expected = table[:6].clone()
    expected[[1, 2, 4]] = torch.cat([first, second])[:, 0] + torch.cat([first, second])[:, 2]
    for k in (backend, twin):
        (program := k.program(6)).embed("x", k.matrix(in_a_layer(table), role="exact"))
        program.add_media("x", 2)
        assert program.run({}, step((0, 6, [0]), tokens=range(6), media=media)).equal(expected)
        assert program.run({}, step((0, 6, [0]), tokens=range(6))).equal(table[:6])
        with pytest.raises((ValueError, IndexError)):
            program.run({}, step((0, 6, [0]), media=[MediaRows(0, noise(1, 42))]))


@pytest.mark.parametrize("width", [3, 37, 64])
def test_sigmoid_gate(backend, width):
    x, weight = noise(5, width) * 4, noise(width, width)
    x[0, :2] = torch.tensor([-1e4, 1e4])
    (program := backend.program(5)).linear("x", "y", matrix := backend.matrix(in_a_layer(weight)))
    program.sigmoid_gate("x", "y")
    torch.testing.assert_close(program.run({"x": x}), matrix.apply(x) * x.sigmoid())


def test_add_normed(backend):
    norm, given = Norm(noise(37), 1e-5, noise(37)), {"x": noise(5, 37) + 3, "y": noise(5, 37)}
    results = []
    for k in (backend, twin):
        (program := k.program(5)).add_normed("x", "y", norm)
        results.append(program.run(given))
    assert_close(*results, torch.float32)


ROUTINGS = [
    Routing(7, 2),
    Routing(12, 3, shared=2, groups=4, chosen_groups=2, scale=16.0),
    Routing(6, 2, shared=3, gated_shared=True, normalise=True),
    Routing(
        12, 4, 1, groups=3, chosen_groups=2, sigmoid=True, normalise=True, scale=2.0, bias=torch.linspace(0, 0.3, 12)
    ),
]


def experts_programs(routing, *backends, poisoned=(), rounded_by=None):
    count, norm = routing.experts + routing.shared, Norm(noise(50), 1e-6)
    ups, downs = noise(count, 42, 50) / 8, noise(count, 50, 21) / 4
    ups[list(poisoned)] = math.nan
    if rounded_by:  # to whole steps of a power of two, which both int8 and bfloat16 hold exactly
        ups, downs = ((weights * rounded_by).round().clamp(-127, 127) / rounded_by for weights in (ups, downs))
        ups[..., 0] = downs[..., 0] = 127 / rounded_by
    for k in backends:
        up, down = k.stack([*map(in_a_layer, ups)], "swiglu"), k.stack([*map(in_a_layer, downs)])
        (program := k.program(60)).experts("x", "logits", routing, up, down, norm)
        yield program


@pytest.mark.parametrize("routing", ROUTINGS)
def test_experts(backend, routing):
    programs = list(experts_programs(routing, backend, twin))
    for rows in (1, 5, 60):
        given = {"x": noise(rows, 50), "logits": torch.randn(rows, routing.experts + routing.gated_shared)}
        assert_close(*(program.run(given) for program in programs), backend.dtype)


def test_int8_experts(int8):
    programs = list(experts_programs(ROUTINGS[1], int8, twin, rounded_by=256))
    for rows in (1, 5, 60):
        given = {"x": noise(rows, 50), "logits": torch.randn(rows, 12)}
        assert_close(*(program.run(given) for program in programs), torch.int8)


def test_experts_may_differ_in_how_they_are_stored(backend):
    x, logits, ups, downs = noise(9, 50), torch.randn(9, 4), noise(4, 42, 50) / 8, noise(4, 50, 21) / 4
    results = []
    for k in (backend, twin):
        names = ["layers.0.up.weight", "layers.0.gate.weight"] * 2  # a router's name keeps it in floats
        up, down = k.stack([*map(Weight.of, ups, names)], "swiglu"), k.stack([*map(Weight.of, downs, names[::-1])])
        (program := k.program(9)).experts("x", "logits", Routing(4, 2), up, down, Norm(torch.ones(50), 1e-6))
        results.append(program.run({"x": x, "logits": logits}))
    assert_close(*results, backend.dtype)


def test_experts_that_were_not_chosen_do_not_run(backend):
    for program in experts_programs(Routing(7, 2), backend, twin, poisoned=range(5)):
        assert program.run({"x": noise(9, 50), "logits": torch.arange(7.0).repeat(9, 1)}).isfinite().all()


@pytest.mark.parametrize("routing", ROUTINGS)
def test_rows_of_nans_leave_the_other_rows_experts_alone(backend, routing):
    (program,) = experts_programs(routing, backend)
    x, logits = noise(60, 50), torch.randn(60, routing.experts + routing.gated_shared)
    expected = program.run({"x": x[:1], "logits": logits[:1]}).clone()
    x[1:], logits[1:] = math.nan, math.nan
    assert program.run({"x": x, "logits": logits})[:1].equal(expected)


def test_lookup_reads_rows_back_from_a_packed_matrix(backend):
    weight, ids = noise(77, 37), torch.tensor([0, 76, 15, 16, 31, 32, 16])
    assert backend.matrix(in_a_layer(weight), role="exact").lookup(ids).equal(weight[ids])
    with pytest.raises(IndexError):
        backend.matrix(in_a_layer(weight)).lookup(torch.tensor([77]))


@pytest.mark.parametrize("vocabulary", [1, 7, 1000, 49153])
def test_sampling(instruction_set, vocabulary):
    choose = random.Random(1).choice
    draws = [
        Draw(choose([0, 0.3, 1, 2]), choose([0, 1, 5, 50]), choose([1, 0.9, 0.3, 0]), choose([0, 0.1]), uniform)
        for uniform in (0.0, *torch.rand(200).tolist())
    ]
    logits = torch.randn(len(draws), vocabulary) * 8
    logits[:, 3::5] = -math.inf
    ours = native.CpuBackend(instruction_set, torch.float32).sample(logits, draws)
    assert ours.equal(twin.sample(logits, draws))


def test_sampling_reports_logits_that_are_not_numbers(instruction_set):
    logits = torch.zeros(4, 37)
    logits[0, 36], logits[1, 0], logits[2] = math.nan, math.inf, -math.inf
    for k in (native.CpuBackend(instruction_set, torch.float32), twin):
        assert k.sample(logits, [Draw(1, 0, 1, 0, 1 - 2**-53)] * 4).tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 36]
