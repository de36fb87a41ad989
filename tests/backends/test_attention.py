"""Paged attention on every instruction set that this machine can run, against plain PyTorch."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

from manymodal.backends.cache import NO_BLOCK, Window, first_visible
from manymodal.backends.ops import Attention, Heads, LatentAttention, LatentShape, Norm
from manymodal.backends.rope import Rope
from manymodal.backends.step import MediaRows, Segment, step_of
from tests.support.kernels import assert_close, noise, twin
from tests.support.steps import in_a_layer, step


def gains(size):
    return Norm(noise(size) / 4 + 1, 1e-6)


def rope(pairs, **options):
    return Rope(torch.rand(pairs), **options) if pairs else None


VARIANTS = {
    "plain": lambda heads: {},
    "rotated and normed": lambda heads: {
        "rope": rope(heads.size // 2, axes=torch.arange(heads.size // 2) % 3),
        "query_norm": gains(heads.size),
        "key_norm": gains(heads.size),
    },
    "half rotated": lambda heads: {"rope": rope(heads.size // 4, gain=1.1, logn_length=30)},
    "bidirectional": lambda heads: {"causal": False},
    "bidirectional in a window": lambda heads: {"causal": False, "window": Window(19)},
    "latent": lambda heads: {
        "heads": replace(heads, latent=True),
        "rope": rope(heads.size // 4),
        "key_norm": gains(heads.size // 2),
    },
    "windowed, with sinks": lambda heads: {"window": Window(19), "sinks": noise(heads.query)},
    "chunked and capped": lambda heads: {"window": Window(24, chunked=True), "soft_cap": 1.5},
}


def attention_program(backend, spec, blocks=40, int8=False):
    cache = backend.kv_cache(spec.cache_spec, blocks, int8=int8)
    for tensor in (cache.keys, cache.values):
        tensor.view(torch.int8).fill_(-1)  # NaNs, as a failed request might leave them
    (program := backend.program(200)).attention("qkv", "out", spec, cache)
    return program


@pytest.mark.parametrize(
    "heads", [Heads(1, 1, 2), Heads(15, 5, 64), Heads(7, 1, 20), Heads(2, 2, 72), Heads(2, 1, 256), Heads(26, 2, 128)]
)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("int8", [False, True], ids=["", "int8"])
def test_paged_attention(backend, heads, variant, int8):
    spec = replace(Attention(heads, heads.size**-0.5), **VARIANTS[variant](heads))
    programs = [attention_program(k, spec, int8=int8) for k in (backend, twin)]
    scattered = random.Random(0).sample(range(40), 39)
    tables, past = [scattered[index::3] for index in range(3)], [0, 0, 0]
    for counts in [(1, 16, 37), (1, 1, 1), (15, 1, 100), (1, 31, 1), (1, 1, 1), (1,), (3,)]:
        for table, done in zip(tables, past, strict=False):
            left_behind = first_visible(spec.window, done) // 16
            table[:left_behind] = [NO_BLOCK] * left_behind
        positions = torch.randint(200, (sum(counts), 3)).numpy()
        given = step(*zip(past, counts, tables, strict=False), window=spec.window, positions=positions)
        qkv = noise(sum(counts), spec.heads.qkv_width)
        # In int8 the two may round a tie in different ways.
        assert_close(*(run.run({"qkv": qkv}, given) for run in programs), torch.bfloat16 if int8 else backend.dtype)
        past = [done + count for done, count in zip(past, counts, strict=False)]


@pytest.mark.parametrize("int8", [False, True], ids=["", "int8"])
@pytest.mark.parametrize("spoiled", [3, 16 + 3, 32 + 3], ids=["query", "key", "value"])
def test_a_nan_reaches_the_result_of_attention(backend, int8, spoiled):
    qkv = noise(5, 48)
    qkv[4, spoiled] = math.nan
    program = attention_program(backend, Attention(Heads(1, 1, 16), 0.25), int8=int8)
    assert program.run({"qkv": qkv}, step((0, 5, [0])))[4].isnan().any()


@pytest.mark.parametrize("int8", [False, True], ids=["", "int8"])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_the_largest_sums_of_attention_do_not_overflow(backend, int8, size):
    """Every channel is alike, and every token weighs the same."""
    program = attention_program(backend, Attention(Heads(1, 1, 576), size**-2 / 576), int8=int8)
    qkv = torch.full((200, 3 * 576), size * 0.9979)
    assert_close(program.run({"qkv": qkv}, step((0, 200, range(13)))), qkv[:, :576], torch.bfloat16)


@pytest.mark.parametrize(("int8", "most_error"), [(False, 0.02), (True, 0.06)])
def test_a_huge_channel_in_every_key_leaves_the_others_their_digits(backend, int8, most_error):
    """As the biases of Qwen2's keys do. Rounding such keys to int8 as they are errs by over 0.15."""
    spec, qkv, given = Attention(Heads(1, 1, 128), 128**-0.5), noise(100, 3 * 128), step((0, 100, range(7)))
    qkv[:, 128 + 60] = 96
    for k in (backend, twin):
        ours, exact = (
            p.run({"qkv": qkv}, given) for p in (attention_program(k, spec, int8=int8), attention_program(twin, spec))
        )
        assert (ours - exact).norm() < most_error * exact.norm()


@pytest.mark.parametrize("window", [None, Window(1), Window(7), Window(16), Window(20, chunked=True)])
def test_windows_caps_and_sinks_follow_their_definitions(backend, window):
    """Against sums written out here, since the plain kernels are what the others are held to."""
    qkv, sinks, cap = noise(50, 4 + 2 + 2, 8), torch.tensor([-99.0, 0.0, 2.0, 99.0]), 1.5
    expected = torch.empty(50, 4, 8)
    for token, head in itertools.product(range(50), range(4)):
        first = 0 if not window else token // 20 * 20 if window.chunked else max(0, token + 1 - window.size)
        keys, values = (qkv[first : token + 1, offset + head // 2] for offset in (4, 6))
        scores = cap * torch.tanh(keys @ qkv[token, head] * 0.4 / cap)
        expected[token, head] = torch.cat([scores, sinks[head : head + 1]]).softmax(0)[:-1] @ values
    spec = Attention(Heads(4, 2, 8), 0.4, window=window, soft_cap=cap, sinks=sinks)
    for k in (backend, twin):
        cache, chunks = k.kv_cache(spec.cache_spec, 4), [(0, 23), (23, 1), (24, 26)]
        steps = {(past, rows): step((past, rows, [2, 0, 3, 1]), window=window) for past, rows in chunks}
        ours = [k.attend(qkv[past:][:rows].flatten(1), spec, cache, given) for (past, rows), given in steps.items()]
        assert_close(torch.cat(ours), expected.flatten(1), backend.dtype)


@pytest.mark.parametrize("window", [None, Window(1), Window(7), Window(20, chunked=True)])
@pytest.mark.parametrize("sees_ahead", ["everywhere", "in spans", "nowhere"])
def test_rows_see_ahead_just_as_far_as_they_may(backend, window, sees_ahead):
    """The rows follow a neighbour's and a past of their own. One span is not bidirectional, and two are adjacent."""
    qkv, query, key = noise(70, 4 + 2 + 2, 8), torch.arange(70)[:, None], torch.arange(70)
    spans, seen = [(8, 37, True), (37, 41, True), (45, 50, False), (66, 70, True)], key <= query
    for start, end, bidirectional in spans:
        seen[start:end, start:end] |= bidirectional and sees_ahead == "in spans"
    if sees_ahead == "everywhere":
        seen |= key - query < (window.size if window else 70)
    if window:
        seen &= key // 20 == query // 20 if window.chunked else query - key < window.size
    q, k, v = qkv.transpose(0, 1).split([4, 2, 2])
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=0.4, enable_gqa=True)
    traits = {"causal": sees_ahead != "everywhere", "bidirectional_media": sees_ahead == "in spans"}
    spec, blocks = Attention(Heads(4, 2, 8), 0.4, window=window, **traits), [2, 0, 3, 1, 4]
    media = [MediaRows(start - 2, torch.empty(end - start, 0), bidirectional) for start, end, bidirectional in spans]
    for k in (backend, twin):
        cache = k.kv_cache(spec.cache_spec, 6)
        k.attend(qkv[:5].flatten(1), spec, cache, step((0, 5, blocks), window=window))
        given = step((0, 3, [5]), (5, 65, blocks), window=window, media=media)
        ours = k.attend(qkv[2:].flatten(1), spec, cache, given)
        assert_close(ours[3:], expected.transpose(0, 1)[5:].flatten(1), backend.dtype)


def test_many_short_sequences_see_only_themselves(backend):
    spec, counts = Attention(Heads(3, 3, 80), 0.1, causal=False), [random.Random(i).randint(1, 16) for i in range(20)]
    given, qkv = step(*((0, count, [block]) for block, count in enumerate(counts))), noise(sum(counts), 3 * 240)
    assert_close(*(k.attend(qkv, spec, k.kv_cache(spec.cache_spec, 20), given) for k in (backend, twin)), backend.dtype)


def test_each_layer_has_its_own_rotary_table_and_block_table(backend):
    specs = [Attention(Heads(2, 1, 16), 0.25, rope=Rope(torch.rand(8)), window=window) for window in (Window(9), None)]
    given = step_of([Segment(0, 40, {None: [0, 1, 2], Window(9): [5, 3, 4]})])
    qkv, results = noise(40, 64), []
    for chosen in (specs, specs[1:], specs[::-1], specs[:1]):
        program = backend.program(40)
        for index, spec in enumerate(chosen):
            program.attention(f"qkv {index}", "out", spec, backend.kv_cache(spec.cache_spec, 6 if spec.window else 3))
        results.append(program.run({f"qkv {index}": qkv for index in range(len(chosen))}, given))
    assert results[0].equal(results[1]) and results[2].equal(results[3]) and not results[0].equal(results[2])


@pytest.mark.parametrize(
    "traits", [{}, {"window": Window(21), "soft_cap": 2.0}, {"window": Window(24, True), "sinks": torch.arange(6.0)}]
)
@pytest.mark.parametrize("int8", [False, True], ids=["", "int8"])
def test_a_rows_bits_do_not_depend_on_how_rows_are_batched(backend, traits, int8):
    heads, x, blocks = Heads(6, 2, 24), noise(280, 50), list(range(18))
    program = backend.program(280)
    program.linear("x", "qkv", backend.matrix(in_a_layer(noise(heads.qkv_width, 50) / 7)), norm=Norm(noise(50), 1e-5))
    spec = Attention(heads, 0.2, **traits)
    program.attention("qkv", "mixed", spec, backend.kv_cache(spec.cache_spec, 18, int8=int8))
    program.linear("mixed", "y", backend.matrix(in_a_layer(noise(60, 144)), None, "swiglu"))
    whole = program.run({"x": x}, step((0, 280, blocks), window=spec.window)).clone()
    for size, backend.kernels.threads in [(1, 1), (7, 3), (35, 5)]:
        steps = {i: step((i, size, blocks), window=spec.window) for i in range(0, 280, size)}
        parts = [program.run({"x": x[i : i + size]}, given).clone() for i, given in steps.items()]
        assert torch.cat(parts).equal(whole)


@pytest.mark.parametrize("segment", [(0, 3, [40]), (0, 3, [-1]), (15, 3, [0]), (0, 2, [0]), (-1, 3, [0])])
def test_a_bad_block_table_is_an_error_and_not_a_stray_write(backend, segment):
    program = attention_program(backend, Attention(Heads(1, 1, 16), 1.0))
    with pytest.raises(ValueError, match=r"block|rows"):
        program.run({"qkv": noise(3, 48)}, step(segment))


@pytest.mark.parametrize(
    "shape", [LatentShape(3, 4, 32, 10, 6), LatentShape(16, 8, 40, 33, 56), LatentShape(5, 2, 5, 7, 31)]
)
def test_latent_attention_is_attention_over_the_expanded_keys_and_values(backend, shape):
    heads, rope, nope, rank = shape.heads, shape.rope_size, shape.nope_size, shape.rank
    expand, norm = noise(heads * (nope + shape.value_size), rank) / 8, Norm(noise(rank) / 4 + 1, 1e-6)
    given = {"queries": noise(21, heads * (rope + nope)), "latent": noise(21, rope + rank)}
    spec = LatentAttention(shape, 0.2, Rope(torch.rand(rope // 2)), norm, in_a_layer(expand))
    program, cache = backend.program(21), backend.kv_cache(shape.cache_spec, 2)
    backend.latent_attention(spec).add_to(program, "queries", "latent", "out", cache)

    def rotated(x):
        angles = torch.arange(21)[:, None, None] * spec.rope.frequencies
        pairs = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([pairs.real, pairs.imag], dim=-1)

    queries, (rope_key, latent) = given["queries"].view(21, heads, -1), given["latent"].split([rope, rank], dim=1)
    expanded = (torch.rms_norm(latent, [rank], norm.weight, norm.eps) @ expand.T).view(21, heads, -1)
    q = torch.cat([rotated(queries[..., :rope]), queries[..., rope:]], dim=-1)
    k = torch.cat([rotated(rope_key[:, None]).expand(-1, heads, -1), expanded[..., :nope]], dim=-1)
    q, k, v = (x.transpose(0, 1) for x in (q, k, expanded[..., nope:]))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2)
    assert_close(program.run(given, step((0, 21, [1, 0]))), expected.transpose(0, 1).flatten(1), backend.dtype)
