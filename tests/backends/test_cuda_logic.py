"""All of the CUDA path that can run without a GPU. tests/gpu has the rest."""

import itertools
import random
import threading

import pytest
import torch
import torch.nn.functional as F

import manymodal
from manymodal.backends.cache import CacheLayout, CacheSpec, Window
from manymodal.backends.cuda import backend as cuda
from manymodal.backends.ops import NO_TOKEN, Attention, Draw, Heads
from manymodal.backends.plain.backend import PlainBackend
from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.errors import InsufficientMemory
from manymodal.engines import worker
from manymodal.loading import chat, footprint, hardware
from manymodal.loading.placement import place_layers
from manymodal.loading.source import ModelSource
from manymodal.weights.store import Weights
from tests.support.cases import ALL, VARIED, assert_cases_pass, suite_of
from tests.support.running import load
from tests.support.scripted import ScriptedEngine
from tests.support.steps import in_a_layer, step
from tests.support.tiers import slow_but_for

CPU, GIB = torch.device("cpu"), 1 << 30
twin = PlainBackend(CPU, torch.float32)
SPECS = {
    "grouped": Attention(Heads(6, 2, 20), 0.2),
    "latent": Attention(Heads(3, 1, 300, latent=True), 0.05),
    "bidirectional": Attention(Heads(2, 2, 64), 0.1, causal=False),
    "windowed": Attention(Heads(4, 2, 16), 0.2, window=Window(7), soft_cap=3.0, sinks=torch.ones(4)),
}
STEPS = [
    [(0, 20, [3, 0]), (0, 5, [1])],
    [(20, 1, [3, 0]), (5, 14, [1, 4]), (0, 2, [2])],
]


def attended(backend, spec):
    generator, program = torch.Generator().manual_seed(0), backend.program(64)
    out = backend.matrix(in_a_layer(torch.eye(spec.heads.qkv_width)))
    program.linear("x", "qkv", out)
    program.attention("qkv", "y", spec, backend.kv_cache(spec.cache_spec, 5))
    inputs = [
        torch.randn(sum(rows for _, rows, _ in parts), spec.heads.qkv_width, generator=generator) for parts in STEPS
    ]
    steps = [step(*parts, window=spec.window) for parts in STEPS]
    return torch.cat([program.run({"x": x}, given) for x, given in zip(inputs, steps, strict=True)])


def attention_error(backend, kind):
    expected = attended(twin, SPECS[kind])
    return float((attended(backend, SPECS[kind]).cpu() - expected).abs().max() / expected.abs().max())


@pytest.fixture
def fused_on_the_cpu(monkeypatch):
    """What PyTorch's variable-length kernels are documented to compute."""

    def fused(query, key, value, packing, spec):
        assert query.shape[-1] % 8 == 0
        mixed = []
        for queries, keys in zip(*(itertools.pairwise(starts.tolist()) for starts in packing[:2]), strict=True):
            q, k, v = (
                x.transpose(0, 1)[None] for x in (query[slice(*queries)], key[slice(*keys)], value[slice(*keys)])
            )
            assert q.shape[2] <= packing.most_queries
            assert k.shape[2] <= packing.most_keys
            mask = (
                torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
                if spec.causal
                else None
            )
            mixed.append(
                F.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale, enable_gqa=True)[0].transpose(0, 1)
            )
        return torch.cat(mixed)

    monkeypatch.setattr(cuda, "fused_attention", fused)


@pytest.mark.parametrize("keys_at_once", [22, 999])
@pytest.mark.parametrize("kind", SPECS)
def test_sequences_are_packed_rightly_for_the_fused_kernel(fused_on_the_cpu, monkeypatch, kind, keys_at_once):
    monkeypatch.setattr(cuda, "_KEYS_AT_ONCE", keys_at_once)
    assert attention_error(cuda.CudaBackend(CPU, torch.float32), kind) < 1e-5


def test_many_rows_go_through_a_matrix_in_blocks():
    weight, x, program = torch.randn(5, 7), torch.randn(9000, 7), twin.program(9000)
    program.linear("x", "y", twin.matrix(in_a_layer(weight)))
    torch.testing.assert_close(program.run({"x": x}), x @ weight.T)


@pytest.mark.parametrize("name", slow_but_for(VARIED, ALL))
def test_every_family_passes_its_cases_that_way(fused_on_the_cpu, monkeypatch, name):
    monkeypatch.setattr(chat, "choose_backend", lambda device, dtype, *_: cuda.CudaBackend(device, dtype))
    folder, suite = suite_of(name)
    assert_cases_pass(manymodal.Model(load(folder, dtype="float32")), suite)


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("kind", SPECS)
def test_pytorchs_kernels_take_our_arguments_and_no_value_is_read_back(monkeypatch, kind, flash):
    """Meta tensors have no values, so anything that waited for the device would raise."""
    monkeypatch.setattr(cuda, "_has_flash", lambda query: flash)
    result = attended(cuda.CudaBackend(torch.device("meta"), torch.float16), SPECS[kind])
    assert result.shape == attended(twin, SPECS[kind]).shape


def draws_and_logits():
    pick = random.Random(0)
    options = itertools.product([0, 0.5, 1.5], [0, 1, 7, 500], [0, 0.6, 1], [0, 0.1])
    draws = [Draw(*option, pick.random()) for option in options]
    logits = torch.randn(len(draws), 333, generator=torch.Generator().manual_seed(0)).mul(3).round(decimals=1)
    logits[:, ::5] = -torch.inf
    logits[3, 7] = logits[40, 7] = torch.nan
    return draws, logits


def test_batched_sampling_picks_what_plain_sampling_does():
    draws, logits = draws_and_logits()
    tokens = cuda.CudaBackend(CPU, torch.float32).sample(logits, draws)
    assert (tokens, tokens.count(NO_TOKEN)) == (twin.sample(logits, draws), 2)


def test_layers_spread_only_when_no_one_gpu_holds_them():
    assert place_layers(2 * GIB, [GIB] * 8, {0: 9 * GIB, 1: 11 * GIB}) == (1, [1] * 8)
    first, places = place_layers(2 * GIB, [GIB] * 8, {0: 7 * GIB, 1: 7 * GIB})
    assert (first, places == sorted(places), set(places)) == (0, True, {0, 1})
    assert places.count(0) <= 5
    with pytest.raises(InsufficientMemory, match=r"needs 10\.0 GiB"):
        place_layers(2 * GIB, [GIB] * 8, {0: 4 * GIB, 1: 4 * GIB})


def test_a_layer_on_another_device_gets_its_inputs_and_its_cache_there(tiny_text):
    source = ModelSource(ModelEntry(model=str(tiny_text)), Settings(device="cpu"))
    family, meta = source.load_family(), torch.device("meta")
    decoder = family.own_architecture().load(
        Weights.of(family.checkpoint), PlainBackend(CPU, torch.float32, [CPU, meta])
    )
    assert [layer.mlp.up.weight.device for layer in decoder.layers] == [CPU, meta]
    decoder.allocate(4, {None: 1})
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta") as raised:
        decoder.forward(step((0, 3, [0]), logit_rows=[2]))
    assert raised.traceback[-2].locals["matrix"] is decoder.head  # only the way back to the head's device fails


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (10 << 20, 10 << 20))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (7, 5) if gpu else (8, 0))
    yield
    hardware.default_budgets.cache_clear()


def test_bfloat16_falls_back_on_an_older_gpu(two_gpus):
    dtypes = [
        hardware.choose_dtype("auto", torch.bfloat16, torch.device(name)) for name in ("cuda:0", "cuda:1", "cuda")
    ]
    assert dtypes == [torch.bfloat16, torch.float16, torch.float16]


def test_the_cache_fills_one_gpu_up_to_the_utilization(two_gpus, tiny_text):
    entry = ModelEntry(model=str(tiny_text))
    settings = Settings(models=[entry], gpu_memory_utilization=0.5)
    family = ModelSource(entry, settings).load_family()
    sizes = footprint.weight_bytes(Weights.of(family.checkpoint), torch.float32)
    layout = CacheLayout(family.own_architecture().cache_specs(), torch.float32)
    need = footprint.measure(sizes, layout, family.context_length, entry, settings, torch.device("cuda"), "batched")
    assert (need.total, need.budget, need.workspace) == (5 << 20, 10 << 20, (5 << 20) // 7)


@pytest.mark.parametrize(("gpu", "layers", "layer"), [(15, 28, 0.43), (16, 28, 0.43), (24, 48, 0.51), (12, 32, 0.4)])
def test_a_model_that_is_measured_to_fit_two_gpus_can_be_placed(monkeypatch, tiny_text, gpu, layers, layer):
    rest, sizes, device = int(3.3 * GIB), [int(layer * GIB)] * layers, torch.device("cuda")
    monkeypatch.setattr(hardware, "default_budgets", lambda *_: [int(0.87 * gpu * GIB)] * 2)
    entry, layout = ModelEntry(model="large"), CacheLayout([CacheSpec(4, 128)] * 28, torch.float16)
    weights = footprint.WeightBytes(rest, sizes)
    need = footprint.measure(weights, layout, 32768, entry, Settings(models=[entry]), device, "batched")
    room = dict.fromkeys((0, 1), int(0.92 * gpu * GIB))
    assert set(place_layers(rest, [size + need.cache // layers for size in sizes], room)[1]) == {0, 1}


def test_a_lost_gpu_shows_as_a_fault(monkeypatch):
    def fail():
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(worker, "_cuda_is_lost", threading.Event())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    engine = ScriptedEngine(16)
    engine._uses_cuda = True
    worker.failure(RuntimeError("broken"))
    assert "restarting" in engine.fault()
    engine.close()
