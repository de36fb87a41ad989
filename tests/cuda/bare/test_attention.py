"""Paged and latent attention, with their cache writes, against plain PyTorch."""

import math
import random
from dataclasses import replace
from itertools import cycle, repeat

import pytest
import torch

from manymodal.backends.cache import NO_BLOCK, Window, first_visible
from manymodal.backends.cuda import latent
from manymodal.backends.cuda.backend import CudaBackend
from manymodal.backends.cuda.kernels import attention
from manymodal.backends.cuda.runtime import Chip
from manymodal.backends.ops import Attention, Heads, LatentAttention, LatentShape
from manymodal.backends.plain import attention as plain_attention
from manymodal.backends.rope import Rope
from manymodal.backends.step import MediaRows, Segment, step_of
from tests.cuda.bare.twin import assert_close, gains, noise, twin, twin_programs
from tests.support.steps import in_a_layer, step

BLOCKS = 60
# Each sequence's rows. They take in tiles that end partway, drafts, a prefill that follows a cached one, and a short
# chunk that comes after a long one.
STEPS = [(1, 16, 141), (1, 1, 1), (3, 29, 2), (1,)]


def rope(pairs, **options):
    return Rope(torch.rand(pairs), **options)


VARIANTS = {
    "plain": lambda heads: {},
    "rotated and normed": lambda heads: {
        "rope": rope(heads.size // 2, axes=torch.arange(heads.size // 2) % 3),
        "query_norm": gains(heads.size),
        "key_norm": gains(heads.size, centred=True),
    },
    "half rotated": lambda heads: {"rope": rope(5, gain=1.1, logn_length=30, axes=torch.tensor([0, 1, 2, 0, 1]))},
    "bidirectional": lambda heads: {"causal": False},
    "latent": lambda heads: {
        "heads": replace(heads, latent=True),
        "rope": rope(heads.size // 4),
        "key_norm": gains(heads.size // 2),
    },
    "windowed, with sinks": lambda heads: {"window": Window(19), "sinks": 3 * noise(heads.query)},
    "chunked and capped": lambda heads: {"window": Window(24, chunked=True), "soft_cap": 1.5},
}


def spoiled_cache(backend, spec):
    """As a failed request might leave it."""
    cache = backend.kv_cache(spec, BLOCKS)
    cache.keys.fill_(math.nan), cache.values.fill_(math.nan)
    return cache


def steps_of(counts_by_step, window=None):
    scattered, sequences = random.Random(0).sample(range(BLOCKS), BLOCKS), len(counts_by_step[0])
    tables, past = [scattered[index::sequences] for index in range(sequences)], [0] * sequences
    for counts in counts_by_step:
        for table, done in zip(tables, past, strict=False):
            left_behind = first_visible(window, done) // 16
            table[:left_behind] = [NO_BLOCK] * left_behind
        positions = torch.randint(200, (sum(counts), 3)).numpy()
        yield step(*zip(past, counts, tables, strict=False), window=window, positions=positions)
        past = [done + count for done, count in zip(past, counts, strict=False)]


def check_attention(backend, spec, counts_by_step=STEPS, make_cache=spoiled_cache):
    compare = twin_programs(backend, lambda p, k: p.attention("qkv", "out", spec, make_cache(k, spec.cache_spec)))
    for given in steps_of(counts_by_step, spec.window):
        compare({"qkv": noise(len(given.tokens), spec.heads.qkv_width)}, given)


@pytest.mark.parametrize(
    ("variant", "backend"),
    [*zip(VARIANTS, cycle([torch.bfloat16, torch.float16])), *zip(VARIANTS, repeat(torch.float32))],
    indirect=["backend"],
    ids=str,
)
def test_each_kind_of_attention(backend, variant):
    heads = Heads(4, 2, 20)
    check_attention(backend, replace(Attention(heads, heads.size**-0.5), **VARIANTS[variant](heads)))


@pytest.mark.parametrize("window", [Window(19), Window(24, chunked=True)], ids=["sliding", "chunked"])
def test_a_window_looks_both_ways_if_attention_is_not_causal(bfloat16, window):
    check_attention(bfloat16, Attention(Heads(1, 1, 16), 0.25, causal=False, window=window), [(150, 1, 20), (3, 2)])


def test_many_short_segments_that_are_not_causal(bfloat16):
    check_attention(bfloat16, Attention(Heads(1, 1, 80), 0.1, causal=False), [(16, 4, 1, 12) * 5])


@pytest.mark.parametrize("window", [None, Window(7)], ids=["whole", "windowed"])
def test_the_rows_of_a_picture_see_each_other(bfloat16, window):
    """One picture is short enough to pass for a draft, and another lies in two tiles."""
    spec = Attention(Heads(2, 1, 16), 0.25, window=window, bidirectional_media=True)
    compare = twin_programs(bfloat16, lambda p, k: p.attention("qkv", "out", spec, spoiled_cache(k, spec.cache_spec)))
    first, second = steps_of([(2, 2, 2), (1, 5, 150)], window)
    spans = [(2, 3, True), (9, 20, False), (110, 30, True), (140, 9, True)]
    media = [MediaRows(start, torch.empty(rows, 1), bidirectional) for start, rows, bidirectional in spans]
    for given in (first, replace(second, media=media)):
        compare({"qkv": noise(len(given.tokens), 64)}, given)


@pytest.mark.parametrize(
    "heads", [Heads(1, 1, 2), Heads(7, 1, 72), Heads(19, 1, 16), Heads(2, 2, 128), Heads(1, 1, 512)]
)
def test_each_shape_of_heads(bfloat16, heads):
    check_attention(bfloat16, Attention(heads, heads.size**-0.5, rope=rope(heads.size // 2)), [(70, 3), (1, 2)])


@pytest.mark.parametrize("multiprocessors", [4, 132])
@pytest.mark.parametrize(
    "traits", [{}, {"window": Window(500), "sinks": torch.tensor([-99.0, 4.0])}], ids=["", "sinks"]
)
def test_a_long_context_is_split_among_programs(float32, monkeypatch, multiprocessors, traits):
    monkeypatch.setattr(attention, "chip_of", lambda device: Chip(multiprocessors, 99 << 10))
    spec, programs = Attention(Heads(2, 1, 16), 0.4, **traits), []
    keys, values = noise(2, 16 * BLOCKS, 1, 16)
    for k in (float32, twin):
        cache = k.kv_cache(spec.cache_spec, BLOCKS)
        cache.keys.copy_(keys), cache.values.copy_(values)
        programs.append(k.program(0))
        programs[-1].attention("qkv", "out", spec, cache)
    given, qkv = step((900, 1, range(59, 0, -1)), (5, 1, [0]), window=spec.window), noise(2, 64)
    assert_close(*(program.run({"qkv": qkv}, given) for program in programs), torch.float32)


def test_each_layer_has_its_own_rotary_table_and_block_table(float32):
    specs = [Attention(Heads(2, 1, 16), 0.25, rope=rope(8), window=window) for window in (Window(9), None)]
    widen = in_a_layer(noise(64, 32) / 4)

    def build(program, k):
        program.attention("qkv", "out", specs[0], spoiled_cache(k, specs[0].cache_spec))
        program.linear("out", "qkv", k.matrix(widen))
        program.attention("qkv", "out", specs[1], spoiled_cache(k, specs[1].cache_spec))

    compare, tables = twin_programs(float32, build), {None: [0, 1, 2], Window(9): [5, 3, 4]}
    for past, rows in (0, 40), (40, 1):
        compare({"qkv": noise(rows, 64)}, step_of([Segment(past, rows, tables, rope_stretch=3.0)]))


def test_attention_outside_a_program(backend):
    spec = Attention(Heads(4, 2, 8), 0.4, window=Window(7), soft_cap=1.5, sinks=torch.tensor([-99.0, 0.0, 2.0, 99.0]))
    caches = [spoiled_cache(k, spec.cache_spec) for k in (backend, twin)]
    for given in steps_of([(23,), (1,)], spec.window):
        qkv = noise(len(given.tokens), 64)
        ours, expected = (k.attend(qkv, spec, c, given) for k, c in zip((backend, twin), caches, strict=True))
        assert_close(ours, expected, backend.dtype)


@pytest.mark.parametrize("int8", [False, True])
def test_a_nan_spoils_its_own_sequence_and_no_other(float32, int8):
    spec = Attention(Heads(2, 1, 16), 0.25)
    cache = float32.kv_cache(spec.cache_spec, BLOCKS, int8=True) if int8 else spoiled_cache(float32, spec.cache_spec)
    (program := float32.program(0)).attention("qkv", "out", spec, cache)
    first, second = steps_of([(20, 20), (1, 1)])
    (qkv := noise(40, 64))[0, 32] = math.nan  # in a key
    assert program.run({"qkv": qkv}, first).isnan().any(1).tolist() == [True] * 20 + [False] * 20
    assert program.run({"qkv": noise(2, 64)}, second).isnan().any(1).tolist() == [True, False]


def check_latent_attention(backend, shape, counts_by_step, make_cache=spoiled_cache, **rope_options):
    expand = in_a_layer(noise(shape.heads * (shape.nope_size + shape.value_size), shape.rank) / 16)
    spec = LatentAttention(shape, 0.1, rope(shape.rope_size // 2, **rope_options), gains(shape.rank), expand)

    def build(program, k):
        k.latent_attention(spec).add_to(program, "queries", "latent", "out", make_cache(k, shape.cache_spec))

    compare = twin_programs(backend, build)
    for given in steps_of(counts_by_step):
        rows, query_width = len(given.tokens), shape.heads * (shape.rope_size + shape.nope_size)
        compare({"queries": noise(rows, query_width), "latent": noise(rows, shape.cache_spec.head_size)}, given)


def test_latent_attention(backend):
    check_latent_attention(backend, LatentShape(3, 4, 10, 6, 70), STEPS, logn_length=30)


@pytest.mark.parametrize("shape", [LatentShape(17, 2, 5, 35, 31), LatentShape(2, 64, 128, 128, 512)])
def test_latent_attention_with_many_heads_and_with_wide_ones(bfloat16, shape):
    check_latent_attention(bfloat16, shape, [(9, 20, 9), (8, 1, 8)])


@pytest.fixture
def int8_cache(monkeypatch):
    """Makes our cache, and then the twin's. Where a value lies between two codes, the twin takes ours."""
    caches, write = [], plain_attention._write

    def write_alike(cache, side, slots, heads):
        write(cache, side, slots, heads)
        ours, own = (caches[0].keys, caches[0].values)[side].cpu(), (cache.keys, cache.values)[side]
        torch.testing.assert_close(caches[0].scales.cpu()[side, slots], cache.scales[side, slots])
        assert (ours[slots] - heads / cache.scales[side, slots]).abs().max() < 0.501
        own[slots] = ours[slots]

    def make(backend, spec):
        caches.append(backend.kv_cache(spec, BLOCKS, int8=True))
        caches[-1].scales.fill_(math.nan)
        return caches[-1]

    monkeypatch.setattr(plain_attention, "_write", write_alike)
    return make


@pytest.mark.parametrize(
    ("variant", "size"), [("rotated and normed", 24), ("windowed, with sinks", 128), ("latent", 20)]
)
def test_an_int8_cache(backend, int8_cache, variant, size):
    spec = replace(Attention(heads := Heads(4, 2, size), size**-0.5), **VARIANTS[variant](heads))
    check_attention(backend, spec, [(1, 70), (1, 1), (3, 9)], int8_cache)


def test_an_int8_latent_cache(backend, int8_cache):
    check_latent_attention(backend, LatentShape(3, 4, 10, 6, 70), [(1, 70), (1, 1), (3, 9)], int8_cache)


def test_small_values_in_an_int8_cache_do_not_underflow_float16(device, int8_cache):
    spec = Attention(Heads(1, 1, 16), 1.0)
    compare = twin_programs(
        CudaBackend(device, torch.float16), lambda p, k: p.attention("qkv", "out", spec, int8_cache(k, spec.cache_spec))
    )
    qkv = noise(40, 48) * torch.tensor([0.25, 0.25, 2**-14]).repeat_interleave(16)
    compare({"qkv": qkv}, next(steps_of([(40,)])))


def test_a_long_latent_prefill_is_expanded_in_parts(float32, monkeypatch):
    monkeypatch.setattr(latent, "_BLOCKS_AT_ONCE", 3)
    monkeypatch.setattr(latent, "_EXPANDED_BYTES", 7000)
    check_latent_attention(float32, LatentShape(3, 4, 10, 6, 20), [(3, 9, 20, 50), (1, 12, 15, 9)])
