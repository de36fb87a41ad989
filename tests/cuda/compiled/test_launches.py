"""What a decode step launches and waits for, on fake CUDA tensors, which raise if a value is read."""

from contextlib import closing

import pytest

from manymodal.core.prompt import Prompt
from manymodal.core.sampling import Sampling
from manymodal.engines.batched.scheduler import StepLimits
from tests.cuda.codes import as_mixed_gguf
from tests.cuda.compiled.fake_gpu import fake_gpu
from tests.cuda.compiled.sized import BLOCKS, CONTEXT, sized
from tests.cuda.compiled.test_compiles import step_with
from tests.support.bare import engine_of, generate

DENSE, WITH_EXPERTS = 12, 20
MOST_IN_A_LAYER = {
    **dict.fromkeys(["Qwen2-VL-7B", "CogAgent-9B", "Qwen3.5-2B", "Qwen3-8B", "Gemma-3-1B"], DENSE),
    **dict.fromkeys(["DeepSeek-V2-Lite", "DeepSeek-V2", "DeepSeek-VL2", "Qwen1.5-MoE-A2.7B"], WITH_EXPERTS),
}
EVERYTHING = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.3, "logprobs": 5}


def launches_by_batch(gpu, name, layers, **options):
    model, counts = sized(name, layers, **options).model, []
    model.allocate(1, blocks := {spec.window: BLOCKS for spec in model.cache_specs})
    for extents in ([(3000, 1)], [(100, 1), (700, 4), (20, 1)], [(500, 1)] * 64, [(40, 1)] * 256):
        gpu.reset()
        model.forward(step_with(extents, blocks))
        assert not gpu.waits
        counts.append(len(gpu.launches))
    return counts


def assert_few_launches(name, **options):
    with fake_gpu() as gpu:
        for two, three in zip(*(launches_by_batch(gpu, name, layers, **options) for layers in (2, 3)), strict=True):
            assert 0 < three - two <= MOST_IN_A_LAYER[name]
            assert two <= 2 * MOST_IN_A_LAYER[name] + 8  # the copy, the embedding, the logit rows and the head


@pytest.mark.parametrize("name", MOST_IN_A_LAYER)
def test_a_layer_takes_few_launches_whatever_the_batch(name):
    assert_few_launches(name)


@pytest.mark.parametrize("name", ["Gemma-3-1B", "DeepSeek-V2-Lite"])
def test_so_does_one_with_mixed_quantized_weights_and_an_int8_cache(name):
    assert_few_launches(name, codes=as_mixed_gguf, int8_cache=True)


@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("sampling", [{}, EVERYTHING], ids=["greedy", "everything"])
@pytest.mark.parametrize("name", ["Qwen2-VL-7B", "DeepSeek-V2-Lite"])
def test_the_engine_waits_once_a_step_and_has_launched_the_next_by_then(name, sampling, graphs):
    tokens = 6
    with fake_gpu() as gpu:
        bare = sized(name)
        limits = StepLimits.of(bare.model.backend, 3, drafts=False, graphs=graphs)
        forward, waits_before = bare.model.forward, []
        bare.model.forward = lambda step: waits_before.append(gpu.waits) or forward(step)
        with closing(engine_of(bare, limits, CONTEXT, CONTEXT)) as engine:
            gpu.reset()
            (reply,) = generate(engine, [(Prompt(range(40)), Sampling(tokens, **sampling))])
            names, waits = [launch.name for launch in gpu.launches], gpu.waits
    assert (len(reply), waits) == (tokens, tokens)
    assert waits_before == [0, *range(tokens - 1)]
    assert names.count("graph") == (tokens - 1 if graphs else 0)
