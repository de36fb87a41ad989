"""A fault is put into each part of the backend, which must then find it as the model loads."""

import pytest
import torch

from manymodal.backends.cuda import adapters, backend, latent, matrices, operations, runtime
from manymodal.core.errors import LoadError
from manymodal.loading import chat
from tests.cuda.served.test_models import assert_answers_as_transformers
from tests.cuda.served.test_quantized import wide
from tests.support.quantized import awq, quantized_copy

pytestmark = pytest.mark.usefixtures("unmeasured")


def fail_to_compile(*given):
    raise RuntimeError("PTX assembly aborted")


def misread_pages(attend):
    return lambda given, pages, *rest: attend(given, pages._replace(table=pages.table.flip(0)), *rest)


def shift_experts(route):
    def wrong(logits, routing):
        experts, weights = route(logits, routing)
        return (experts + 1) % routing.experts, weights

    return wrong


def lose_states(delta_net):
    return lambda source, gates, spec, states, *rest: delta_net(source, gates, spec, states.clone(), *rest)


FAULTS = {
    "compiling": ("llama", operations, "write_cache", lambda sound: fail_to_compile, "PTX assembly aborted"),
    "prefill": ("llama", operations, "attend_prefill", misread_pages, "Attend into"),
    "latent decode": ("deepseek_v2", latent, "attend_decode", misread_pages, "AttendLatent into"),
    "routing": ("deepseek_v2", operations, "route", shift_experts, "Experts into"),
    "states": ("qwen3_next", operations, "delta_net", lose_states, "the state after GatedDeltaNet"),
    "adapters": ("llama", adapters, "add_low_rank", lambda sound: lambda *given: None, "a product with adapters"),
    "masks": ("llama", backend, "ban_tokens", lambda sound: lambda *given: None, "sampling gives"),
}


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_named_and_the_plain_ones_serve(on_gpu, miniature, monkeypatch, caplog, fault):
    kind, module, name, spoil, cause = FAULTS[fault]
    monkeypatch.setattr(module, name, spoil(getattr(module, name)))
    model = on_gpu(miniature(kind), kernels="auto")
    (said,) = errors(caplog)
    assert cause in said and "SERVED WITH THE FAR SLOWER PLAIN" in said
    assert "kernels plain," in model.engine.description
    assert_answers_as_transformers(model, miniature(kind))


def swap_outputs(kernel):
    return lambda *given: kernel(*given).flip(-1)


def swap_scales(attend):
    return lambda given, *rest: attend(given._replace(scales=given.scales.flip(0)), *rest)


@pytest.mark.parametrize(
    ("kind", "kernel", "cause"),
    [("llama", "widen", "a quantized product"), ("mixtral", "multiply_packed_by_expert", "the experts' product")],
)
def test_the_plain_kernels_take_over_packed_weights(on_gpu, tmp_path, monkeypatch, caplog, kind, kernel, cause):
    quantized, dense = quantized_copy(wide(tmp_path, kind), tmp_path, awq(16))
    monkeypatch.setattr(matrices, kernel, swap_outputs(getattr(matrices, kernel)))
    model = on_gpu(quantized, kernels="auto")
    (said,) = errors(caplog)
    assert cause in said and "kernels plain," in model.engine.description
    assert_answers_as_transformers(model, dense)


def test_an_int8_cache_is_checked_outside_programs_too(on_gpu, tiny_text, monkeypatch):
    monkeypatch.setattr(operations, "attend_prefill", swap_scales(operations.attend_prefill))
    for model_impl in ("auto", "transformers"):
        with pytest.raises(LoadError, match="Attend into"):
            on_gpu(tiny_text, kv_cache_dtype="int8", model_impl=model_impl)


def test_sound_kernels_pass_it_on_layers_that_are_spread_over_two_gpus(on_gpu, emulated, miniature, monkeypatch):
    emulated.count = 2
    monkeypatch.setattr(chat, "place_layers", lambda rest, layers, room: (0, [1, 0]))
    assert "kernels cuda," in on_gpu(miniature("qwen3_next")).engine.description
    assert torch.cuda.memory_reserved(1)


def test_kernels_cuda_makes_that_an_error(on_gpu, tiny_text, monkeypatch):
    monkeypatch.setattr(operations, "write_cache", fail_to_compile)
    with pytest.raises(LoadError, match=r"PTX assembly aborted.*--kernels cuda"):
        on_gpu(tiny_text)


@pytest.mark.usefixtures("unchecked")
def test_a_graph_that_replays_nothing_is_done_without(on_gpu, tiny_text, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    model = on_gpu(tiny_text, kernels="auto")
    (said,) = errors(caplog)
    assert "CUDA graphs failed their self-check" in said
    assert "kernels cuda," in model.engine.description
    assert_answers_as_transformers(model, tiny_text)
    with pytest.raises(LoadError, match="CUDA graphs failed"):
        on_gpu(tiny_text)


def test_a_fault_that_loses_the_gpu_ends_the_load(on_gpu, tiny_text, monkeypatch):
    monkeypatch.setattr(operations, "write_cache", fail_to_compile)
    monkeypatch.setattr(runtime, "lost_gpu", lambda: 0)
    with pytest.raises(LoadError, match="GPU 0 cannot be used again until a restart"):
        on_gpu(tiny_text, kernels="auto")
