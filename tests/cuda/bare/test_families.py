"""Our own families' miniatures, through its encoder, the self-check, the graphs and the engine."""

import json

import pytest
import torch

from manymodal.backends.cache import CacheLayout
from manymodal.backends.cuda.backend import CudaBackend
from manymodal.backends.plain.backend import PlainBackend
from manymodal.core.prompt import MediaSpan, Prompt
from manymodal.core.sampling import Sampling
from manymodal.engines.batched.peak import measure_peak
from manymodal.engines.batched.scheduler import StepLimits
from manymodal.weights.quantizer import Quantizer
from manymodal.weights.roles import role_of
from tests.cuda.bare.twin import twin
from tests.support.bare import engine_of, generate, load_bare
from tests.support.published import MAKERS

CONTEXT = 512
LIMITS = StepLimits(4, prefill_tokens=48, prefill_tokens_beside_streams=32, rows_with_drafts=4, graph_rows=4)
pytestmark = pytest.mark.usefixtures("coarse_tiles")


def miniature(model_type, folder, backend):
    return load_bare(json.loads((MAKERS[model_type](folder) / "config.json").read_text()), backend, CONTEXT, "cpu")


def replies(bare, jobs, limits=LIMITS):
    engine = engine_of(bare, limits, CONTEXT, 4 * CONTEXT)
    try:
        assert engine.runner.has_graphs == isinstance(bare.model.backend, CudaBackend)
        outputs = generate(engine, jobs)
    finally:
        engine.close()
    return [[o.token_id for o in reply] for reply in outputs], [o.score.logprob for reply in outputs for o in reply]


@pytest.mark.parametrize(  # With the two in int4 below, these have the parts of all the others.
    "model_type", ["deepseek_vl_v2", "chatglm", "qwen", "qwen2_audio", "qwen2_5_vl", "qwen3_vl", "qwen3_5_moe"]
)
def test_a_family_gives_the_plain_kernels_tokens(float32, tmp_path, model_type):
    ours, plain = (miniature(model_type, tmp_path, backend) for backend in (float32, twin))
    spans = [] if plain.media is None else [MediaSpan(2, len(plain.model.encode(plain.media)), b"key", plain.media)]
    jobs = [
        (Prompt(range(5, 65), spans), Sampling(4, logprobs=0)),
        (Prompt([7, 8, 9]), Sampling(3, temperature=0.8, top_k=20, repetition_penalty=1.2, logprobs=2)),
    ]
    tokens, logprobs = replies(plain, jobs)
    assert replies(ours, jobs) == (tokens, pytest.approx(logprobs, abs=1e-3))


class Rounding(PlainBackend):
    """Has the weights that int4's codes mean."""

    quantizer = Quantizer("int4", twin.device)

    def matrix(self, weight, bias=None, activation="none", *, role=None):
        return super().matrix(self.quantizer.quantized(weight, role or role_of(weight.source)), bias, activation)

    def stack(self, experts, activation="none"):
        return super().stack([self.quantizer.quantized(expert, "layer") for expert in experts], activation)


@pytest.mark.parametrize("model_type", ["deepseek_v2", "qwen2_vl"])
def test_a_family_in_int4_gives_the_tokens_of_its_rounded_weights(device, tmp_path, model_type):
    backend = CudaBackend(device, torch.float32, quantizer=Rounding.quantizer, required=True)
    ours, plain = (miniature(model_type, tmp_path, k) for k in (backend, Rounding(twin.device, torch.float32)))
    spans = [] if plain.media is None else [MediaSpan(2, len(plain.model.encode(plain.media)), b"key", plain.media)]
    tokens, logprobs = replies(plain, jobs := [(Prompt(range(5, 25), spans), Sampling(2, logprobs=0))])
    assert replies(ours, jobs) == (tokens, pytest.approx(logprobs, abs=1e-3))


@pytest.mark.parametrize("model_type", ["deepseek_vl_v2", "qwen3_vl", "qwen3_5"])
def test_sound_kernels_pass_the_self_check(bfloat16, tmp_path, model_type):
    bare = miniature(model_type, tmp_path, bfloat16)
    bare.model.allocate(1, {None: 1})
    bfloat16.self_check(bare.vocabulary)
    assert bfloat16.uses_triton


def test_padded_graphs_and_drafts_change_no_token(float32, tmp_path):
    """Eleven streams are padded to sixteen rows, and the bias makes replies repeat, so that drafts fill the rest."""
    ours, plain = (miniature("qwen", tmp_path, backend) for backend in (float32, twin))
    biased = Sampling(6, logprobs=0, logit_bias={20: 9.0}, presence_penalty=0.5)
    jobs = [(Prompt([20] * 14), biased), *((Prompt([n, n + 1]), Sampling(2 + n % 2, logprobs=0)) for n in range(10))]
    limits = StepLimits(11, 64, 64, rows_with_drafts=8, graph_rows=11)
    tokens, logprobs = replies(plain, jobs, limits)
    assert replies(ours, jobs, limits) == (tokens, pytest.approx(logprobs, abs=1e-3))


def test_serving_stays_under_the_measured_peak(device, bfloat16, tmp_path):
    bare, limits = miniature("qwen2_vl", tmp_path, bfloat16), StepLimits(4, 128, 64, graph_rows=4)
    bare.model.allocate(1, {None: 1})
    (peak,) = measure_peak(bare.model, limits, CONTEXT, bare.media, [device.index]).values()
    bare.model.allocate(1, {None: 1})
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)
    torch.cuda.reset_peak_memory_stats(device)
    cache = CacheLayout(bare.model.cache_specs, torch.bfloat16).bytes_for(4 * CONTEXT)
    replies(bare, [(Prompt(range(n, n + 150)), Sampling(2, temperature=1, logprobs=5)) for n in range(4)], limits)
    assert torch.cuda.max_memory_reserved(device) - before - cache <= peak
