"""Neighbours, caches and preemption never change an answer."""

import threading
from dataclasses import replace

import psutil
import pytest
import torch

from manymodal.backends.choose import choose_backend
from manymodal.backends.ops import Attention, Heads
from manymodal.core.prompt import MediaSpan
from manymodal.core.request import RawPrompt
from manymodal.engines.batched.media_cache import MediaCache
from tests.support.oracle import our_chat
from tests.support.outside import unavailable
from tests.support.pictures import drawing
from tests.support.running import alone, greedy, is_idle, load, together, tokens_and_scores
from tests.support.steps import step


@pytest.fixture
def vision(tiny_vision):
    """The model, and a list that grows with each tile it encodes."""
    model, encoded = load(tiny_vision), []
    media = model.engine.runner.media
    encode = media._encode
    media._encode = lambda tile: encoded.append(tile) or encode(tile)
    return model, encoded


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_crowd_in_a_tight_cache_gives_the_same_bits_as_running_alone(tiny_text, dtype):
    roomy, tight = load(tiny_text, dtype=dtype), load(tiny_text, dtype=dtype, kv_cache_memory_bytes="80KiB")
    if "native" not in roomy.engine.description:
        unavailable("only the native kernels promise identical bits")
    prompts = [RawPrompt([9] * 20 + list(range(10 + size, 10 + 2 * size)), echo=size % 2) for size in range(5, 60, 7)]
    jobs = [greedy(roomy, prompt, max_tokens=100) for prompt in prompts]
    jobs = [(prompt, replace(sampling, temperature=1.0, frequency_penalty=0.5)) for prompt, sampling in jobs]
    for job, crowded in zip(jobs, together(tight, jobs), strict=True):
        lone = alone(roomy, job)
        assert tokens_and_scores(crowded) == tokens_and_scores(lone)
        assert crowded[0].prompt_scores == lone[0].prompt_scores
    assert tight.engine.scheduler.preemptions > 0
    assert is_idle(tight.engine)


def test_pictures_of_one_size_do_not_share_a_prefix(tiny_vision, vision):
    model, _ = vision
    red, blue = (greedy(model, our_chat([drawing(colour), "What is it?"])) for colour in ("red", "blue"))
    assert red[0].token_ids == blue[0].token_ids
    first, second, third = (alone(model, job) for job in (red, blue, red))
    assert tokens_and_scores(second) == tokens_and_scores(alone(load(tiny_vision), blue)) != tokens_and_scores(first)
    assert tokens_and_scores(third)[1] == pytest.approx(tokens_and_scores(first)[1], abs=1e-5)
    assert third[0].cached_tokens > len(red[0].token_ids) - 17


def test_adding_a_second_picture_reuses_the_first(vision):
    model, _ = vision
    opening = [drawing("red"), "Once upon a time " * 5]
    alone(model, first := greedy(model, our_chat(opening)))
    outputs = alone(model, greedy(model, our_chat([*opening, drawing("blue")])))
    assert outputs[0].cached_tokens >= first[0].media[-1].end


def test_a_picture_is_encoded_once_whatever_comes_before_it(vision):
    model, encoded = vision
    jobs = [greedy(model, our_chat([text, drawing("red")])) for text in ("One", "Two", "Three", "Four")]
    together(model, jobs[:3])
    alone(model, jobs[3])
    assert len(encoded) == len(jobs[0][0].media) == 5


@pytest.mark.parametrize(("pause", "streams_move"), [(0.01, True), (600, False)])
def test_small_steps_give_way_to_a_queue_of_pictures_but_only_for_a_while(
    tiny_vision, monkeypatch, pause, streams_move
):
    monkeypatch.setattr("manymodal.engines.batched.engine._LONGEST_PAUSE", pause)
    model, stepped, moved = load(tiny_vision), threading.Semaphore(0), []
    runner = model.engine.runner
    encode, run = runner.media._encode, runner.run

    def slowly(tile):
        if not moved and len(model.engine.scheduler.running) == 3:
            while stepped.acquire(blocking=False):
                pass
            moved.append(all(stepped.acquire(timeout=30 if streams_move else 0.3) for _ in range(2)))
        return encode(tile)

    runner.media._encode, runner.run = slowly, lambda *step: stepped.release() or run(*step)
    jobs = [greedy(model, our_chat([drawing(colour), "What is it?"])) for colour in ("red", "blue")]
    together(model, [*jobs, greedy(model, our_chat(["Hello"]), max_tokens=200)])
    assert moved == [streams_move]


def test_embeddings_in_use_are_kept_past_the_caches_budget():
    calls, done = [], threading.Semaphore(0)
    cache = MediaCache(lambda payload: calls.append(payload) or torch.zeros(1, 4), done.release, recent_bytes=16)
    spans = [MediaSpan(0, 1, bytes([index]), index) for index in range(3)]
    for _ in range(2):
        cache.hold(spans)
        for span in spans * 2:
            if span.key not in cache:
                cache.start_encoding(span)
                done.acquire()
                assert cache.collect() is None
        cache.release(spans)
    assert calls == [0, 1, 2, 0, 1]


@pytest.mark.parametrize("kind", ["auto", "plain"])
def test_a_cache_takes_memory_only_as_it_is_used(kind):
    backend, spec = choose_backend(torch.device("cpu"), torch.float32, kind), Attention(Heads(8, 8, 64), 1.0)
    before = psutil.Process().memory_info().rss
    (program := backend.program(16)).attention("qkv", "out", spec, backend.kv_cache(spec.cache_spec, 2**15))
    program.run({"qkv": torch.ones(16, spec.heads.qkv_width)}, step((0, 16, [0])))
    assert psutil.Process().memory_info().rss - before < 100 << 20  # of 2 GiB
