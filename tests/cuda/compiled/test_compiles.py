"""What a model launches compiles for each chip, fits its shared memory, and in decode keeps to its registers."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from manymodal.backends.cache import Window, blocks_for
from manymodal.backends.cuda.backend import CudaBackend
from manymodal.backends.cuda.kernels.routing import assign, route
from manymodal.backends.ops import Attention, DeltaNet, DeltaShape, Draw, Heads, LowRank, Norm, Penalty, Routing
from manymodal.backends.step import MediaRows, Segment, step_of
from tests.cuda.codes import FORMATS, as_int4, as_mixed_gguf
from tests.cuda.compiled.compiler import Variant
from tests.cuda.compiled.fake_gpu import CHIPS, GPU, fake_gpu
from tests.cuda.compiled.sized import BLOCKS, sized
from tests.support.steps import in_a_layer

# Each is its sequences' past tokens and rows.
DECODE = [(3000, 1)], [(500, 1)] * 64
PREFILL = [(500, 1), (100, 1024)]
# The first have every kind of kernel. The others only change some sizes, so each is compiled for one chip.
MODELS = [
    *product(CHIPS, ["Qwen2-VL-7B", "DeepSeek-V2-Lite", "Gemma-3-1B"]),
    *product([80], ["Qwen2-Audio-7B", "Qwen-7B", "DeepSeek-VL2-tiny"]),
    *product([89], ["DeepSeek-V2", "Qwen1.5-MoE-A2.7B", "Qwen3.5-2B"]),
    *product([90], ["CogAgent-9B", "DeepSeek-VL2", "Qwen3-8B"]),
]
OTHER_ATTENTION = {
    "gpt-oss": Attention(Heads(64, 8, 64), 0.125, window=Window(128), sinks=torch.zeros(64)),
    "Gemma-2-9B": Attention(Heads(16, 8, 256), 0.0625, window=Window(4096), soft_cap=50.0),
    "Whisper": Attention(Heads(20, 20, 64), 0.125),
    "ModernBERT": Attention(Heads(12, 12, 64), 0.125, causal=False, window=Window(65)),
    "Gemma-4": Attention(Heads(8, 2, 512), 1.0, bidirectional_media=True),
    "Qwen3-VL's tower": Attention(Heads(16, 16, 72), 0.1, causal=False),
}
_compiled = {}


def _chip_or_name(given):
    return f"sm_{given}" if isinstance(given, int) else str(given)


on_each_chip = pytest.mark.parametrize("architecture", CHIPS, ids=_chip_or_name)


def step_with(extents, windows):
    segments = [Segment(past, rows, {w: range(blocks_for(past + rows)) for w in windows}) for past, rows in extents]
    return step_of(segments, logit_rows=np.cumsum([rows for _, rows in extents]) - 1)


def assert_compiles(gpu, architecture, *, may_spill):
    variants = [Variant(launch, architecture) for launch in gpu.launches if launch.kernel]
    assert variants
    for variant in variants:
        if (key := (architecture, variant.key)) not in _compiled:
            _compiled[key] = variant.compile()
        assert _compiled[key].shared_memory <= CHIPS[architecture][1], str(variant)
        assert may_spill or not _compiled[key].spilled, str(variant)
    gpu.reset()


def assert_model_compiles(name, architecture, dtype, **options):
    with fake_gpu(architecture) as gpu:
        model = sized(name, dtype=dtype, **options).model
        model.allocate(1, blocks := {spec.window: BLOCKS for spec in model.cache_specs})
        for extents in (*DECODE, PREFILL):
            model.forward(step_with(extents, blocks))
            assert_compiles(gpu, architecture, may_spill=extents is PREFILL or dtype == torch.float32)


@pytest.mark.parametrize(("architecture", "name"), MODELS, ids=_chip_or_name)
def test_a_model(architecture, name):
    assert_model_compiles(name, architecture, torch.bfloat16)


@pytest.mark.parametrize(  # float32 needs the most shared memory, and sm_89 has the least.
    ("architecture", "dtype"), [(80, torch.float16), (89, torch.float32), (90, torch.float16)], ids=_chip_or_name
)
def test_the_other_dtypes(architecture, dtype):
    assert_model_compiles("DeepSeek-V2-Lite", architecture, dtype)


@pytest.mark.parametrize(
    ("architecture", "name", "codes"),
    [(80, "Qwen2-VL-7B", as_mixed_gguf), (90, "DeepSeek-V2-Lite", as_int4)],
    ids=["Qwen2-VL-7B-sm_80", "DeepSeek-V2-Lite-sm_90"],
)
def test_quantized_weights_and_an_int8_cache(architecture, name, codes):
    assert_model_compiles(name, architecture, torch.bfloat16, codes=codes, int8_cache=True)


@pytest.mark.parametrize("name", ["MXFP4", "GPTQ, reordered", "FP8"])
@on_each_chip
def test_a_quantized_format(architecture, name):
    with fake_gpu(architecture) as gpu:
        matrix = CudaBackend(GPU, torch.float16).matrix(in_a_layer(FORMATS[name](64, 4096)))
        matrix.apply(torch.empty(1, 4096, device=GPU))
        assert_compiles(gpu, architecture, may_spill=False)


@pytest.mark.parametrize("name", OTHER_ATTENTION)
@on_each_chip
def test_attention_outside_a_program(architecture, name):
    spec = OTHER_ATTENTION[name]
    with fake_gpu(architecture) as gpu:
        backend = CudaBackend(GPU, torch.bfloat16)
        cache = backend.kv_cache(spec.cache_spec, BLOCKS)
        for extents in (DECODE[0], PREFILL) if spec.causal else ([(0, 512)],):
            media = [MediaRows(1, torch.empty(256, 1), True)] if extents is PREFILL else []
            step = replace(step_with(extents, [spec.window]), media=media)
            qkv = torch.empty(len(step.tokens), spec.heads.qkv_width, dtype=torch.bfloat16, device=GPU)
            backend.attend(qkv, spec, cache, step)
            assert_compiles(gpu, architecture, may_spill=extents not in DECODE)


@pytest.mark.parametrize(
    ("architecture", "dtype"), [*((chip, torch.bfloat16) for chip in CHIPS), (89, torch.float32)], ids=_chip_or_name
)
def test_a_gated_delta_net_with_adapters(architecture, dtype):
    """At the widths of Qwen3-Next."""
    shape, heads = DeltaShape(16, 32, 128, 128, 4), torch.ones(32)
    spec = DeltaNet(shape, torch.ones(shape.qkv_width, 4), heads, heads, Norm(torch.ones(128), 1e-6))
    with fake_gpu(architecture) as gpu:
        backend = CudaBackend(GPU, dtype)
        (program := backend.program(0)).delta_net("qkvz", "ba", "y", spec, backend.state_cache(shape.cache_spec, 2))
        program.sigmoid_gate("gate", "y")
        program.linear("y", "x", matrix := backend.matrix(in_a_layer(torch.empty(2048, 4096)), None, "geglu_erf"))
        matrix.set_adapter(1, [LowRank(0, torch.ones(16, 4096), torch.ones(2048, 16))])
        for extents in (DECODE[1], PREFILL):
            step = step_of([Segment(past, rows, {}, adapter=1) for past, rows in extents])
            widths = {"qkvz": shape.qkv_width + shape.value_width, "ba": 64, "gate": 4096}
            program.run({k: torch.empty(len(step.tokens), n, dtype=dtype, device=GPU) for k, n in widths.items()}, step)
            assert_compiles(gpu, architecture, may_spill=extents is PREFILL or dtype == torch.float32)


def test_routing_among_hundreds_of_experts():
    with fake_gpu(90) as gpu:
        deepseek_v3 = Routing(256, 8, 1, 8, 4, sigmoid=True, normalise=True, bias=torch.empty(256, device=GPU))
        qwen3_next = Routing(512, 10, normalise=True, shared=1, gated_shared=True)
        for routing in (deepseek_v3, qwen3_next):
            experts, _ = route(torch.empty(64, routing.experts + routing.gated_shared, device=GPU), routing)
            assign(experts, routing.experts + 1)
        assert_compiles(gpu, 90, may_spill=False)


@on_each_chip
def test_sampling(architecture):
    with fake_gpu(architecture) as gpu:
        backend, logits = CudaBackend(GPU, torch.bfloat16), torch.empty(64, 152064, device=GPU)
        backend.penalise(logits, {3: Penalty(1.1, np.arange(900, dtype=np.int32), {5: 1.0})})
        backend.ban(logits, {4: np.ones(152064, bool)})
        backend.sample(logits, [Draw(1, 40, 0.9, 0.05, 0.5)] * 64)
        assert_compiles(gpu, architecture, may_spill=False)
