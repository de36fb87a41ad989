"""pytest -m gpu tests/gpu. These need neither FastAPI nor a client."""

import warnings

import pytest
import torch

import manymodal
from manymodal.backends.cuda.backend import CudaBackend
from manymodal.loading import hardware
from tests.backends.test_cuda_logic import attention_error, draws_and_logits, twin
from tests.support.cases import ALL, IN_TRANSFORMERS, assert_cases_pass, logprobs_for, suite_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
SMALL = {"device": "cuda", "kv_cache_memory_bytes": "256MiB"}


@pytest.fixture(autouse=True)
def full_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize(
    ("engine", "name"), [*(("batched", n) for n in ALL), *(("reference", n) for n in IN_TRANSFORMERS)]
)
def test_the_reference_checkpoints_pass_in_float32(engine, name):
    folder, suite = suite_of(name)
    with manymodal.load(folder, engine=engine, dtype="float32", **SMALL) as model:
        assert_cases_pass(model, suite)


@pytest.mark.parametrize("name", ALL)
def test_half_precision_stays_close(name):
    folder, suite = suite_of(name)
    with manymodal.load(folder, engine="batched", **SMALL) as model:
        for case in suite["cases"]:
            assert logprobs_for(model, case)[0] == pytest.approx(case["logprobs"][0], abs=0.56)


@pytest.mark.parametrize("quantization", ["bnb-4bit", "bnb-8bit"])
def test_quantized_models_answer(quantization):
    with manymodal.load(suite_of("qwen2-moe")[0], engine="batched", quantization=quantization, **SMALL) as model:
        assert model.chat("Hi", max_tokens=4, ignore_eos=True).completion_tokens == 4


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2**-6)])
@pytest.mark.parametrize("kind", ["grouped", "latent", "bidirectional", "windowed"])
def test_fused_attention_matches_plain(kind, dtype, tolerance):
    assert attention_error(CudaBackend(torch.device("cuda"), dtype), kind) < tolerance


def test_sampling_matches_plain():
    draws, logits = draws_and_logits()
    assert CudaBackend(torch.device("cuda"), torch.float32).sample(logits.cuda(), draws) == twin.sample(logits, draws)


def test_the_host_waits_no_more_often_for_sixteen_sequences_than_for_one():
    def waits(model, count):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            model.generate(["Hi"] * count, max_tokens=40, ignore_eos=True, logprobs=1, presence_penalty=1)
            torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    with manymodal.load(suite_of("qwen2.5")[0], engine="batched", **SMALL) as model:
        assert waits(model, 16) < 2 * waits(model, 1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
@pytest.mark.parametrize("name", ["deepseek-v2", "qwen2-vl"])
def test_layers_spread_over_two_gpus(name, monkeypatch):
    monkeypatch.setattr(
        "manymodal.loading.chat.place_layers", lambda rest, layers, room: (0, [0] + [1] * (len(layers) - 1))
    )
    folder, suite = suite_of(name)
    with manymodal.load(folder, engine="batched", dtype="float32", **SMALL) as model:
        assert torch.cuda.memory_allocated(1) > 0
        assert_cases_pass(model, suite)
    hardware.release_memory()
