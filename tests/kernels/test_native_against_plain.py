"""Every instruction set that this machine can run, against plain PyTorch, on awkward shapes."""

import math
import random
from dataclasses import replace

import pytest
import torch

from manymodal.backends.ops import NO_TOKEN, Attention, Draw, Heads, Norm, Rotation, Routing, Segment
from manymodal.backends.plain.backend import PlainKernels
from tests.support.outside import unavailable

try:
    from manymodal.backends.cpu import backend as native
except ImportError:
    native = None

CPU = torch.device("cpu")
# As a share of the result's largest value. The twin runs in float32, and bfloat16 rounds at 2**-9.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-6, torch.int8: 2**-12}
twin = PlainKernels(CPU, torch.float32)


@pytest.fixture(params=native.instruction_sets() if native else [None])
def instruction_set(request):
    if request.param is None:
        unavailable("the native kernels were not built")
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def kernels(request, instruction_set):
    kernels = native.NativeKernels(instruction_set, request.param)
    kernels.threads = 2  # make test gives torch one
    return kernels


def noise(*shape):
    """Values that bfloat16 holds exactly."""
    return torch.randn(*shape).bfloat16().float()


def assert_close(actual, expected, dtype):
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype] * float(expected.abs().max()))


@pytest.mark.parametrize("activation", ["none", "swiglu", "gelu", "gelu_tanh", "quick_gelu"])
@pytest.mark.parametrize("norm_kind", [None, "rms", "layer"])
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 2), (33, 70), (250, 194), (960, 64)])
def test_linear(kernels, activation, norm_kind, inputs, outputs):
    weight, bias = noise(outputs, inputs) / 4, noise(outputs) if outputs % 4 else None
    norm = norm_kind and Norm(noise(inputs), 1e-5, noise(inputs) if norm_kind == "layer" else None)
    programs = [k.program(41) for k in (kernels, twin)]
    for program, k in zip(programs, (kernels, twin), strict=True):
        program.linear("x", "y", k.matrix(weight, bias, activation), norm=norm, accumulate=inputs > 3)
    for rows in (*range(1, 15), 25, 41):
        given = {"x": noise(rows, inputs) + 1, "y": noise(rows, outputs // 2 if activation == "swiglu" else outputs)}
        assert_close(*(program.run(given) for program in programs), kernels.dtype)


def test_linear_over_several_bands_of_rows(kernels):
    weight, x = noise(70, 33), noise(803, 33)
    (program := kernels.program(len(x))).linear("x", "y", kernels.matrix(weight))
    assert_close(program.run({"x": x}), x @ weight.T, kernels.dtype)


@pytest.fixture
def int8(instruction_set):
    kernels = native.NativeKernels(instruction_set, torch.bfloat16, int8=True).for_layer(0)
    kernels.threads = 2
    return kernels


def as_stored(kernels, weight):
    return kernels.matrix(weight).lookup(torch.arange(len(weight)))


@pytest.mark.parametrize("activation", ["none", "swiglu"])
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 2), (33, 70), (129, 194), (400, 34), (960, 64)])
def test_int8_linear_is_the_plain_product_of_the_rounded_weights(int8, activation, inputs, outputs):
    weight, bias, norm = noise(outputs, inputs), noise(outputs), Norm(noise(inputs), 1e-5)
    weight[:, 128:] /= 8
    weight[1, :128] = 0
    rounded = as_stored(int8, weight)
    for run, rounded_run in zip(weight.split(128, 1), rounded.split(128, 1), strict=True):
        assert ((run - rounded_run).abs() <= run.abs().amax(1, keepdim=True) / 253).all()
    (ours := int8.program(41)).linear("x", "y", int8.matrix(weight, bias, activation), norm=norm)
    (plain := twin.program(41)).linear("x", "y", twin.matrix(rounded, bias, activation), norm=norm)
    x = noise(41, inputs)
    assert_close(whole := ours.run({"x": x}).clone(), plain.run({"x": x}), torch.int8)
    for rows in (*range(1, 15), 25):
        assert ours.run({"x": x[-rows:]}).equal(whole[-rows:])


def test_int8_sums_do_not_overflow_and_nans_are_not_lost(int8):
    (program := int8.program(6)).linear("x", "y", int8.matrix(torch.ones(1, 4096)))
    x = torch.tensor([[1.0], [-1e30], [0.0], [1.0], [1.0], [1.0]]).repeat(1, 4096)
    x[3, 7], x[4, 4095], x[5, 130] = math.nan, math.inf, -math.inf
    y = program.run({"x": x})[:, 0]
    assert y[:3].tolist() == pytest.approx([4096, -4096e30, 0], rel=1e-5)
    assert y[3:].isnan().all()


def test_activations_survive_huge_inputs(kernels):
    x = torch.tensor([[-1e4], [-90.0], [0.0], [90.0], [1e4]]).bfloat16().float()
    for activation in ("swiglu", "gelu", "gelu_tanh", "quick_gelu"):
        results = []
        for k in (kernels, twin):
            (program := k.program(5)).linear("x", "y", k.matrix(torch.ones(2, 1), None, activation))
            results.append(program.run({"x": x}))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("shape", [(3, 10, 36), (16, 64, 48), (5, 33, 7)])
def test_linear_by_group(kernels, shape):
    weight, x = noise(*shape), noise(15, shape[0] * shape[2])
    results = []
    for k in (kernels, twin):
        (program := k.program(15)).linear("x", "y", k.matrix(weight))
        results.append(program.run({"x": x}))
    assert_close(*results, kernels.dtype)


def test_add_normed(kernels):
    norm, given = Norm(noise(37), 1e-5, noise(37)), {"x": noise(5, 37) + 3, "y": noise(5, 37)}
    results = []
    for k in (kernels, twin):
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


def experts_programs(routing, *all_kernels, poisoned=(), rounded_by=None):
    count, norm = routing.experts + routing.shared, Norm(noise(50), 1e-6)
    ups, downs = noise(count, 42, 50) / 8, noise(count, 50, 21) / 4
    ups[list(poisoned)] = math.nan
    if rounded_by:  # to whole steps of a power of two, which both int8 and bfloat16 hold exactly
        ups, downs = ((weights * rounded_by).round().clamp(-127, 127) / rounded_by for weights in (ups, downs))
        ups[..., 0] = downs[..., 0] = 127 / rounded_by
    for k in all_kernels:
        up, down = [k.matrix(w, None, "swiglu") for w in ups], [k.matrix(w) for w in downs]
        (program := k.program(60)).experts("x", "logits", routing, up, down, norm)
        yield program


@pytest.mark.parametrize("routing", ROUTINGS)
def test_experts(kernels, routing):
    programs = list(experts_programs(routing, kernels, twin))
    for rows in (1, 5, 60):
        given = {"x": noise(rows, 50), "logits": torch.randn(rows, routing.experts + routing.gated_shared)}
        assert_close(*(program.run(given) for program in programs), kernels.dtype)


def test_int8_experts(int8):
    programs = list(experts_programs(ROUTINGS[1], int8, twin, rounded_by=256))
    for rows in (1, 5, 60):
        given = {"x": noise(rows, 50), "logits": torch.randn(rows, 12)}
        assert_close(*(program.run(given) for program in programs), torch.int8)


def test_experts_may_differ_in_how_they_are_stored(kernels):
    x, logits, ups, downs = noise(9, 50), torch.randn(9, 4), noise(4, 42, 50) / 8, noise(4, 50, 21) / 4
    results = []
    for k in (kernels, twin):
        makers = [k, k.unquantized()] * 2
        up = [maker.matrix(w, None, "swiglu") for maker, w in zip(makers, ups, strict=True)]
        down = [maker.matrix(w) for maker, w in zip(reversed(makers), downs, strict=True)]
        (program := k.program(9)).experts("x", "logits", Routing(4, 2), up, down, Norm(torch.ones(50), 1e-6))
        results.append(program.run({"x": x, "logits": logits}))
    assert_close(*results, kernels.dtype)


def test_experts_that_were_not_chosen_do_not_run(kernels):
    for program in experts_programs(Routing(7, 2), kernels, twin, poisoned=range(5)):
        assert program.run({"x": noise(9, 50), "logits": torch.arange(7.0).repeat(9, 1)}).isfinite().all()


@pytest.mark.parametrize("routing", ROUTINGS)
def test_rows_of_nans_leave_the_other_rows_experts_alone(kernels, routing):
    (program,) = experts_programs(routing, kernels)
    x, logits = noise(60, 50), torch.randn(60, routing.experts + routing.gated_shared)
    expected = program.run({"x": x[:1], "logits": logits[:1]}).clone()
    x[1:], logits[1:] = math.nan, math.nan
    assert program.run({"x": x, "logits": logits})[:1].equal(expected)


def test_lookup_reads_rows_back_from_a_packed_matrix(kernels):
    weight, ids = noise(77, 37), torch.tensor([0, 76, 15, 16, 31, 32, 16])
    assert kernels.unquantized().matrix(weight).lookup(ids).equal(weight[ids])
    with pytest.raises(IndexError):
        kernels.matrix(weight).lookup(torch.tensor([77]))


def attention_program(kernels, spec, blocks=40):
    cache = kernels.kv_cache(spec.heads, blocks)
    for tensor in (cache.keys, cache.values):
        tensor.fill_(math.nan)  # as a failed request might leave them
    (program := kernels.program(200)).attention("qkv", "out", spec, cache)
    return program


@pytest.mark.parametrize(
    "heads", [Heads(1, 1, 2), Heads(15, 5, 64), Heads(7, 1, 20), Heads(2, 2, 72), Heads(26, 2, 128)]
)
@pytest.mark.parametrize("variant", ["plain", "rotated and normed", "half rotated", "bidirectional", "latent"])
def test_paged_attention(kernels, heads, variant):
    norms = [Norm(noise(heads.size) / 4 + 1, 1e-6) if variant == "rotated and normed" else None for _ in range(2)]
    if variant == "latent":
        heads, norms = replace(heads, latent=True), [None, Norm(noise(heads.size // 2) / 4 + 1, 1e-6)]
    spec = Attention(heads, heads.size**-0.5, variant != "bidirectional", *norms)
    programs = [attention_program(k, spec) for k in (kernels, twin)]
    pairs = {"rotated and normed": heads.size // 2, "half rotated": heads.size // 4, "latent": heads.size // 4}.get(
        variant
    )
    scattered = random.Random(0).sample(range(40), 39)
    tables, past = [scattered[index::3] for index in range(3)], [0, 0, 0]
    for counts in [(1, 16, 37), (1, 1, 1), (15, 1, 100), (1, 31, 1), (1, 1, 1), (1,), (3,)]:
        segments = [Segment(*fields) for fields in zip(past, counts, tables, strict=False)]
        scale = torch.rand(sum(counts)) + 0.5 if variant == "half rotated" else None
        angles = torch.randn(sum(counts), pairs or 0)
        given = ({"qkv": noise(sum(counts), heads.qkv_width)}, segments, Rotation(angles.cos(), angles.sin(), scale))
        assert_close(*(program.run(*given) for program in programs), kernels.dtype)
        past = [done + count for done, count in zip(past, counts, strict=False)]


def test_a_rows_bits_do_not_depend_on_how_rows_are_batched(kernels):
    heads, x, blocks = Heads(6, 2, 24), noise(70, 50), list(range(5))
    program = kernels.program(70)
    program.linear("x", "qkv", kernels.matrix(noise(heads.qkv_width, 50) / 7), norm=Norm(noise(50), 1e-5))
    program.attention("qkv", "mixed", Attention(heads, 0.2), kernels.kv_cache(heads, 5))
    program.linear("mixed", "y", kernels.matrix(noise(60, 144), None, "swiglu"))
    whole = program.run({"x": x}, [Segment(0, 70, blocks)]).clone()
    for size, kernels.threads in [(1, 1), (7, 3), (35, 5)]:
        parts = [program.run({"x": x[i : i + size]}, [Segment(i, size, blocks)]).clone() for i in range(0, 70, size)]
        assert torch.cat(parts).equal(whole)


@pytest.mark.parametrize("segment", [Segment(0, 3, [40]), Segment(0, 3, [-1]), Segment(15, 3, [0]), Segment(0, 2, [0])])
def test_a_bad_block_table_is_an_error_and_not_a_stray_write(kernels, segment):
    program = attention_program(kernels, Attention(Heads(1, 1, 16), 1.0))
    with pytest.raises(ValueError, match=r"block|segments"):
        program.run({"qkv": noise(3, 48)}, [segment])


@pytest.mark.parametrize("vocabulary", [1, 7, 1000, 49153])
def test_sampling(instruction_set, vocabulary):
    choose = random.Random(1).choice
    draws = [
        Draw(choose([0, 0.3, 1, 2]), choose([0, 1, 5, 50]), choose([1, 0.9, 0.3, 0]), choose([0, 0.1]), uniform)
        for uniform in (0.0, *torch.rand(200).tolist())
    ]
    logits = torch.randn(len(draws), vocabulary) * 8
    logits[:, 3::5] = -math.inf
    ours = native.NativeKernels(instruction_set, torch.float32).sample(logits, draws)
    assert ours == twin.sample(logits, draws)


def test_sampling_reports_logits_that_are_not_numbers(instruction_set):
    logits = torch.zeros(4, 37)
    logits[0, 36], logits[1, 0], logits[2] = math.nan, math.inf, -math.inf
    for k in (native.NativeKernels(instruction_set, torch.float32), twin):
        assert k.sample(logits, [Draw(1, 0, 1, 0, 1 - 2**-53)] * 4) == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 36]
