"""One request cannot harm another, and nothing hangs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tests.support.http import CHAT, COMPLETIONS, content, data_events, error_of, serving, user
from tests.support.pictures import drawing, image_part
from tests.support.running import is_idle, load, wait_until

ENDLESS = {"max_tokens": 450, "ignore_eos": True}


def slowed(engine, monkeypatch):
    """Returns the list of steps run so far. Unstopped, an endless request would now outlast any wait."""
    steps, run = [], engine.runner.run

    def slow_run(chunks, samplers):
        steps.append(chunks)
        time.sleep(0.1)
        return run(chunks, samplers)

    monkeypatch.setattr(engine.runner, "run", slow_run)
    return steps


@pytest.fixture
def batched(tiny_vision):
    with serving(load(tiny_vision, max_num_seqs=4)) as api:
        yield api


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 6])
def test_work_stops_and_memory_is_freed_when_clients_leave(batched, monkeypatch, stream, n):
    steps = slowed(batched.model.engine, monkeypatch)
    with ExitStack() as clients:
        for _ in range(5):  # more than a batch, so some leave while queued
            clients.enter_context(batched.open_socket(stream=stream, n=n, **ENDLESS))
        wait_until(lambda: len(steps) >= 3 and batched.model.engine.scheduler.waiting)
    wait_until(lambda: is_idle(batched.model.engine) and batched.in_flight == 0)
    assert len(steps) < ENDLESS["max_tokens"] / 2


def held_encoder(api, monkeypatch):
    """The encoder waits for the returned gate. The list gets an entry for each tile that it starts."""
    media, gate, started = api.model.engine.runner.media, threading.Event(), []
    encode = media._encode
    monkeypatch.setattr(media, "_encode", lambda tile: (started.append(tile), gate.wait(30), encode(tile))[-1])
    return gate, started


def test_text_is_served_while_a_picture_is_encoded_and_leaving_ends_the_prefill(batched, monkeypatch):
    gate, started = held_encoder(batched, monkeypatch)
    with batched.open_socket(messages=[user([image_part(drawing("red"))])]):
        wait_until(lambda: started)
        assert batched.chat(ignore_eos=True)["usage"]["completion_tokens"] == 8
    wait_until(lambda: is_idle(batched.model.engine))
    gate.set()
    batched.chat()
    assert len(started) == 1  # of five


def test_an_encoder_that_raises_or_stalls_fails_only_those_who_need_it(tiny_vision, monkeypatch):
    picture = {"messages": [user([image_part(drawing("red"))])]}
    with serving(load(tiny_vision, stall_timeout=2)) as api:
        with monkeypatch.context() as patch:
            patch.setattr(api.model.engine.runner.media, "_encode", lambda tile: 1 / 0)
            assert "ZeroDivisionError" in error_of(api.post(**picture), 500)["message"]
        gate, _ = held_encoder(api, monkeypatch)
        assert "--stall-timeout" in error_of(api.post(**picture), 500)["message"]
        assert api.post().status_code == 200 and "media encoder" in api.model.engine.stall()
        gate.set()
        wait_until(lambda: api.model.engine.runner.media.busy_seconds is None)
        assert api.model.engine.stall() is None
        assert api.post(**picture).status_code == 200


def test_a_request_with_many_choices_leaves_room_for_others(batched, monkeypatch):
    steps = slowed(batched.model.engine, monkeypatch)
    with batched.open_socket(n=64, **ENDLESS):
        wait_until(lambda: steps)
        batched.chat(max_tokens=2)
        assert len(steps) < ENDLESS["max_tokens"] / 2


def test_requests_that_outlast_a_shutdown_get_an_error(tiny_text, monkeypatch):
    with ThreadPoolExecutor(2) as pool:
        with serving(load(tiny_text), drain_timeout=0.2) as api:
            slowed(api.model.engine, monkeypatch)
            whole, stream = (
                pool.submit(
                    httpx.post, api.url + CHAT, json=api.body(CHAT, ENDLESS | {"stream": stream}), trust_env=False
                )
                for stream in (False, True)
            )
            wait_until(lambda: len(api.model.engine.scheduler.running) == 2)
        assert error_of(whole.result(), 503)["code"] == "engine_unavailable"
        assert "shut down" in data_events(stream.result().text)[-1]


def test_the_reference_engine_stops_when_a_client_leaves(tiny_text):
    with serving(load(tiny_text, engine="reference")) as api:
        steps = []
        api.model.engine._model.register_forward_hook(lambda *_: steps.append(time.sleep(0.05)))
        with api.open_socket(**ENDLESS):
            wait_until(lambda: steps)
        api.chat()
        assert len(steps) < ENDLESS["max_tokens"] / 2


def test_a_client_that_stops_reading_holds_nobody_up(batched):
    expected = content(batched.chat(temperature=0))
    with batched.open_socket(stream=True, n=16, logprobs=True, top_logprobs=20, **ENDLESS):
        wait_until(lambda: batched.in_flight == 1)
        assert content(batched.chat(temperature=0)) == expected


@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_a_bad_request_in_a_batch_fails_alone(batched, monkeypatch, fault):
    prompts = [f"Once upon a time {index}" for index in range(3)]

    def story(prompt):
        return batched.complete(prompt=prompt, seed=3, max_tokens=12, ignore_eos=True)["choices"][0]["text"]

    def broken_embeddings(span):
        if fault == "raises":
            raise MemoryError("no room for this picture")
        return embeddings(span) * float("nan")

    expected = [story(prompt) for prompt in prompts]
    engine = batched.model.engine
    embeddings = engine.runner.media.embeddings
    monkeypatch.setattr(engine.runner.media, "embeddings", broken_embeddings)
    steps = slowed(engine, monkeypatch)
    with ThreadPoolExecutor(3) as pool:
        stories = pool.map(story, prompts)
        wait_until(lambda: steps)
        error = error_of(batched.post(messages=[user([image_part(drawing("red"), detail="low")])]), 500)
        assert list(stories) == expected
    assert ("no room" if fault == "raises" else "NaN") in error["message"]
    assert any(len(step) > 1 and any(chunk.sequence.media for chunk in step) for step in steps)
    wait_until(lambda: is_idle(engine))
    assert [story(prompt) for prompt in prompts] == expected


@pytest.mark.parametrize("good_steps", [0, 3])
def test_a_reference_model_that_raises_fails_that_request_only(tiny_text, good_steps):
    with serving(load(tiny_text, engine="reference")) as api:
        countdown = iter(range(good_steps, -99, -1))

        def fail_once(*_):
            if next(countdown) == 0:
                raise RuntimeError("broken")

        api.model.engine._model.register_forward_hook(fail_once)
        assert "broken" in error_of(api.post(ignore_eos=True), 500)["message"]
        assert api.chat(ignore_eos=True)["usage"]["completion_tokens"] == 8


def test_the_engine_recovers_from_a_fault_in_its_own_bookkeeping(batched, monkeypatch):
    monkeypatch.setattr(batched.model.engine.scheduler, "plan", lambda: 1 / 0)
    assert error_of(batched.post(COMPLETIONS), 500)["code"] == "generation_failed"
    assert batched.complete(ignore_eos=True)["usage"]["completion_tokens"] == 8
