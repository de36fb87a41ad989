"""Architectures with no layers of ours, on the batched engine, against transformers' eager `generate`."""

import json
import logging
import re
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers.models.mamba import modeling_mamba as mamba
from transformers.models.mixtral import modeling_mixtral as mixtral

from manymodal.backends.cache import Window
from manymodal.core.errors import LoadError
from manymodal.core.request import RawPrompt
from manymodal.layers.transformers_model.matrices import Handle
from tests.engine.test_speculation import counting_drafts
from tests.support import miniatures
from tests.support.adopted import ADOPTED, TRAINED_CONTEXT, WINDOW
from tests.support.http import serving
from tests.support.kernels import as_kept
from tests.support.oracle import TOLERANCE, Oracle, assert_matches
from tests.support.running import alone, greedy, is_idle, load, together, tokens_and_scores

LONG = torch.randint(10, 430, (300,), generator=torch.Generator().manual_seed(0)).tolist()
# One outgrows the window, one the trained context, and two share a start with the longest.
PROMPTS = [LONG[-4:], LONG[5 : TRAINED_CONTEXT - 1], LONG, [*LONG[:290], 11, 12]]


@pytest.fixture(scope="module")
def adopted(tmp_path_factory):
    return cache(lambda name: miniatures.adopted(tmp_path_factory.mktemp("adopted"), *ADOPTED[name]))


@cache
def answers(folder):
    oracle = Oracle(folder)
    return [oracle.continued(prompt) for prompt in PROMPTS]


def assert_answers_rightly(model, folder):
    jobs = [greedy(model, RawPrompt(prompt)) for prompt in PROMPTS]
    for job, outputs, expected in zip(jobs, together(model, jobs), answers(folder), strict=True):
        assert_matches(job, outputs, expected)
    assert_matches(jobs[2], again := alone(model, jobs[2]), answers(folder)[2])
    assert again[0].cached_tokens == 288
    assert is_idle(model.engine)


def matrices_of(model):
    parameters = model.engine.runner.model.module.module.named_parameters(remove_duplicate=False)
    of_a_scan = "conv|A_log|dt_proj|x_proj_|mamba.D|rg_lru"
    return {name: x for name, x in parameters if x.ndim > 1 and not re.search(f"bias$|{of_a_scan}", name)}


@pytest.mark.parametrize("name", ADOPTED)
def test_it_is_batched_on_our_matrices_and_matches_transformers(adopted, name):
    model = load(folder := adopted(name), engine="batched", model_impl="transformers")
    assert "layers from transformers" in model.engine.description
    assert_answers_rightly(model, folder)
    assert all(isinstance(matrix, Handle) for matrix in matrices_of(model).values())


@pytest.mark.parametrize("name", ["sinks", "chunks", "soft caps", "latent attention"])
def test_so_it_does_on_the_plain_kernels(adopted, name):
    model = load(adopted(name), engine="batched", model_impl="transformers", kernels="plain")
    assert_answers_rightly(model, adopted(name))


@pytest.mark.parametrize("kind", ["llama3", "qwen3_moe", "windowed", "gemma3_text"])
def test_an_architecture_of_our_own_can_be_sent_that_way(miniature, kind):
    model = load(miniature(kind), model_impl="transformers")
    assert "layers from transformers" in model.engine.description
    assert "layers from" not in load(miniature(kind)).engine.description
    assert_answers_rightly(model, miniature(kind))


@pytest.mark.parametrize("name", ["sinks", "LongRoPE, recomputed", "short convolutions"])
def test_preemption_changes_no_answer(adopted, name):
    model = load(adopted(name), max_model_len=64, max_num_seqs=3, kv_cache_memory_bytes=_two_contexts(adopted(name)))
    oracle, prompts = Oracle(adopted(name)), [LONG[start : start + 14] for start in range(4)]
    jobs = [greedy(model, RawPrompt(prompt), 44) for prompt in prompts]
    for prompt, job, outputs in zip(prompts, jobs, together(model, jobs), strict=True):
        assert_matches(job, outputs, oracle.continued(prompt, 44))
    assert model.engine.scheduler.preemptions > 0


def _two_contexts(folder):
    specs = load(folder, max_model_len=64).engine.runner.model.cache_specs
    return 2 * sum(spec.values_per_token * (48 if spec.window else 64) + 3 * spec.state_size for spec in specs) * 4


def test_layers_that_share_a_cache_take_no_memory(adopted):
    specs = load(adopted("shared caches")).engine.runner.model.cache_specs
    sliding = Window(WINDOW)
    assert [(s.window, s.shared_with) for s in specs] == [(sliding, None), (None, None), (sliding, 0), (None, 1)]
    assert [spec.values_per_token for spec in specs] == [64, 128, 0, 0]


def test_a_prompt_is_scored_as_a_plain_forward_pass_scores_it(adopted):
    model, ids = load(folder := adopted("chunks")), torch.tensor([LONG])
    (output,) = alone(model, greedy(model, RawPrompt(LONG, echo=True), 0))
    expected = Oracle(folder).model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    assert [s.logprob for s in output.prompt_scores] == pytest.approx(expected.flatten().tolist(), abs=TOLERANCE)


def test_guesses_and_constraints_work(adopted):
    guessing, plodding = load(adopted("sinks")), load(adopted("sinks"), "plodding", speculation=False)
    right, wanted = counting_drafts(guessing), ["Hello there, friend."] * 6
    layout = {"type": "json_schema", "json_schema": {"name": "echoes", "schema": {"enum": [wanted]}}}
    with serving(guessing, plodding) as api:
        fields = {"response_format": layout, "temperature": 0, "max_tokens": 200, "logprobs": True}
        ours, expected = (api.chat(**fields, model=name)["choices"][0] for name in ("tiny", "plodding"))
    assert json.loads(ours["message"]["content"]) == wanted and right
    scores = [[entry["logprob"] for entry in choice["logprobs"]["content"]] for choice in (ours, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=TOLERANCE)


def test_int8_takes_the_layers_and_the_head_but_no_router_or_embedding(adopted):
    def formats(handle):
        packed = handle.operand.packed
        return {matrix.weights.format for matrix in getattr(packed, "matrices", [packed])}

    matrices = matrices_of(load(adopted("experts"), quantization="int8"))
    exact = {name for name, handle in matrices.items() if formats(handle) != {as_kept("int8")}}
    assert exact == {"model.embed_tokens.weight", "model.layers.0.mlp.gate.weight", "model.layers.1.mlp.gate.weight"}


def test_a_tied_head_is_the_embedding_itself(adopted):
    matrices = matrices_of(load(adopted("soft caps")))
    assert matrices["lm_head.weight"].operand is matrices["model.embed_tokens.weight"].operand


def test_a_norm_goes_to_our_kernel_only_if_it_does_the_same(adopted, monkeypatch):
    def is_ours(name):
        return "forward" in vars(load(adopted(name)).engine.runner.model.module.module.model.norm)

    assert is_ours("experts") and is_ours("soft caps")  # which adds 1 to its weights
    _wrapped(monkeypatch, mixtral.MixtralRMSNorm, "forward", lambda own, norm, x: own(norm, x - x.mean(-1, True)))
    assert not is_ours("experts")


def test_a_failing_request_spares_its_neighbours(adopted):
    model = load(folder := adopted("experts"))
    jobs = [greedy(model, RawPrompt(prompt)) for prompt in PROMPTS[:2]]
    outside = (replace(jobs[0][0], token_ids=[5, 9999]), jobs[0][1])
    failed, *spared = together(model, [outside, *jobs], return_exceptions=True)
    assert "outside the embedding" in str(failed)
    assert [tokens_and_scores(outputs)[0] for outputs in spared] == [tokens for _, tokens, _ in answers(folder)[:2]]


def _wrapped(monkeypatch, owner, name, wrapper):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: wrapper(original, *given, **named))


def mixes_neighbouring_rows(monkeypatch):
    _wrapped(monkeypatch, mixtral.MixtralRMSNorm, "forward", lambda own, norm, x: own(norm, x + x.cumsum(1) / 9))


def counts_positions_by_itself(monkeypatch):
    def counted(own, rotary, x, position_ids):
        return own(rotary, x, position_ids[:, :1] + torch.arange(x.shape[1]))

    _wrapped(monkeypatch, mixtral.MixtralRotaryEmbedding, "forward", counted)


def stretches_by_the_whole_batch(monkeypatch):
    def stretched(own, rotary, x, position_ids):
        return own(rotary, x, position_ids / (2 if position_ids.max() > 400 else 1))

    _wrapped(monkeypatch, mixtral.MixtralRotaryEmbedding, "forward", stretched)


def adds_an_argument(monkeypatch):
    _wrapped(monkeypatch, mixtral.MixtralAttention, "forward", lambda own, *a, **k: own(*a, **k, dilation=2))


def skips_distant_keys(monkeypatch):
    def near(batch, head, query, key):
        return (query - key < 200) | (key % 2 == 0)

    _wrapped(monkeypatch, mixtral, "create_causal_mask", lambda own, **k: own(**k, and_mask_function=near))


def has_other_experts_than_it_declares(monkeypatch):
    monkeypatch.setattr(mixtral.MixtralExperts, "_apply_gate", lambda experts, x: x.chunk(2, dim=-1)[0])


@pytest.mark.parametrize(
    ("oddity", "reason"),
    [
        (mixes_neighbouring_rows, "answers change when its rows are batched"),
        (counts_positions_by_itself, "answers change"),
        (stretches_by_the_whole_batch, "answers change"),
        (has_other_experts_than_it_declares, "answers change"),
        (adds_an_argument, "attention with dilation"),
        (skips_distant_keys, "not causal, windowed or chunked"),
    ],
)
def test_what_would_run_wrongly_is_refused(adopted, monkeypatch, oddity, reason):
    oddity(monkeypatch)
    with pytest.raises(LoadError, match=f"{reason}.*--engine auto or reference"):
        load(adopted("experts"), engine="batched")


def test_no_kernels_for_a_gpu_are_advised(adopted, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    monkeypatch.setattr(logging.Logger, "warning_once", logging.Logger.warning)
    load(adopted("short convolutions"))
    assert "much slower" not in caplog.text


def test_a_scan_that_drops_its_state_between_chunks_is_refused(adopted, monkeypatch):
    def forgetful(own, mixer, x, time_step, b, c, gate, cache, **options):
        cache.get_recurrent_states_to_keep = lambda *_: 0
        return own(mixer, x, time_step, b, c, gate, cache, **options)

    folder = adopted("Mamba-1 alone")
    _wrapped(monkeypatch, mamba, "mamba_scan_forward", forgetful)
    with pytest.raises(LoadError, match="answers change"):
        load(folder, engine="batched")


@pytest.mark.parametrize(
    ("model_type", "differences", "reason"),
    [
        ("bloom", {}, "does not use transformers' attention interface"),
        ("falcon", ADOPTED["its own linear class"][1] | {"alibi": True}, "when its rows are batched"),
        ("llama", {"sliding_window": 100}, "a sliding window that its mask does not have"),
    ],
)
def test_what_batched_lacks_goes_to_reference_with_a_log_line(tmp_path, caplog, model_type, differences, reason):
    model = load(folder := miniatures.adopted(tmp_path, model_type, differences))
    assert model.engine.name == "reference"
    assert reason in caplog.text
    job = greedy(model, RawPrompt(LONG[:30]))
    assert_matches(job, alone(model, job), Oracle(folder).continued(LONG[:30]))
