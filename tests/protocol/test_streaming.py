"""Streaming and usage."""

import json
import re
import threading
import time

import openai
import pytest

from manymodal.server import generation
from tests.support.http import CHAT, COMPLETIONS, content, data_events, deltas, error_of, serving, user
from tests.support.pictures import drawing, image_part
from tests.support.running import wait_until
from tests.support.scripting import say

both_routes = pytest.mark.parametrize("route", [CHAT, COMPLETIONS])


@pytest.fixture
def quick_pings(monkeypatch):
    assert generation.PING_SECONDS <= 15
    monkeypatch.setattr(generation, "PING_SECONDS", 0.05)


def open_stream(api):
    return api.http.stream("POST", CHAT, json=api.body(CHAT, {"stream": True}))


@both_routes
def test_a_stream_is_data_events_and_comments_ended_by_done(scripted, quick_pings, route):
    say(scripted, "a\r\n", gate := threading.Event(), "\u2028b")
    threading.Timer(0.3, gate.set).start()
    response = scripted.post(route, stream=True, max_tokens=30)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert re.fullmatch(r"((data: \{[ -~]*\}|: ping)\n\n)+data: \[DONE\]\n\n", response.text)
    assert ": ping\n\n" in response.text


def test_every_chat_chunk_has_the_same_head(api):
    chunks = api.stream(n=2)
    assert len({(chunk["id"], chunk["created"], chunk["model"], chunk["object"]) for chunk in chunks}) == 1
    assert (chunks[0]["object"], chunks[0]["model"]) == ("chat.completion.chunk", "org/tiny")
    assert {choice["index"] for chunk in chunks for choice in chunk["choices"]} == {0, 1}


def test_each_choice_has_one_role_first_and_one_finish_reason_last(api):
    choices = [choice for chunk in api.stream(n=3) for choice in chunk["choices"]]
    for index in range(3):
        first, *middle, last = [choice for choice in choices if choice["index"] == index]
        assert first["delta"]["role"] == "assistant"
        assert not any("role" in choice["delta"] for choice in [*middle, last])
        assert all(choice["finish_reason"] is None for choice in [first, *middle])
        assert last["finish_reason"] in ("stop", "length")


def test_an_empty_reply_still_has_its_role_and_finish(scripted):
    say(scripted)
    first, last = (chunk["choices"][0] for chunk in scripted.stream())
    assert (first["delta"], last["finish_reason"]) == ({"role": "assistant", "content": ""}, "stop")


def test_only_comments_come_before_the_first_token(scripted, quick_pings):
    say(scripted, gate := threading.Event(), "Hello")
    with open_stream(scripted) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines) for _ in range(3)] == [": ping"] * 3
        gate.set()
        first = json.loads(next(line for line in lines if line.startswith("data:"))[5:])
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": "Hello"}


@both_routes
def test_include_usage_adds_one_last_chunk(api, route):
    *chunks, last = api.stream(route, stream_options={"include_usage": True}, ignore_eos=True)
    assert all(chunk["usage"] is None and chunk["choices"] for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)


@both_routes
def test_without_include_usage_every_chunk_has_a_choice(api, route):
    assert all(chunk["choices"] and "usage" not in chunk for chunk in api.stream(route))


def test_continuous_usage_gives_running_totals(scripted):
    script = say(scripted, "The quick brown fox")
    chunks = scripted.stream(stream_options={"include_usage": True, "continuous_usage_stats": True}, max_tokens=30)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == [*range(1, len(script) + 1), len(script) + 1, len(script) + 1]


def test_usage_counts_token_ids_and_not_text(scripted):
    script = say(scripted, *"Hello there 你好")  # one character at a time, unlike the tokenizer's own choice
    usage = scripted.chat(max_tokens=50)["usage"]
    assert usage["completion_tokens"] == len(script) + 1
    assert usage["prompt_tokens"] == len(scripted.model.engine.jobs[0].prompt.token_ids)
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]


@pytest.mark.parametrize("model", ["org/tiny", "vision"])
def test_streamed_and_whole_replies_agree(api, model):
    parts = ["Once upon a time " * 9, *([image_part(drawing("red"))] if model == "vision" else [])]
    fields = {"model": model, "messages": [user(parts)], "seed": 4, "max_tokens": 40}
    api.chat(**fields)
    whole, chunks = api.chat(**fields), api.stream(**fields, stream_options={"include_usage": True})
    assert ("".join(deltas(chunks)), chunks[-1]["usage"]) == (content(whole), whole["usage"])
    prompt_tokens, cached = whole["usage"]["prompt_tokens"], whole["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached == ((prompt_tokens - 1) // 16 * 16 if api.model.engine.name == "batched" else 0)


def test_pings_do_not_outlive_a_stalled_generation(scripted_model, quick_pings):
    with serving(scripted_model(stall_timeout=0.4)) as api:
        say(api, "Hello", gate := threading.Event())
        text = api.post(stream=True).text
        assert ": ping" in text
        assert "no progress" in json.loads(data_events(text)[-1])["error"]["message"]
        assert error_of(api.http.get("/health"), 503)["code"] == "engine_unavailable"
        gate.set()
        wait_until(lambda: api.http.get("/health").status_code == 200)
        time.sleep(0.6)  # an idle model is not a stalled one
        assert content(api.chat()) == "Hello"


@both_routes
@pytest.mark.parametrize("before", ["", "Hello there"])
def test_a_failure_after_the_200_is_one_error_event(scripted, route, before):
    say(scripted, before, RuntimeError("broken"))
    *chunks, last = map(json.loads, data_events(scripted.post(route, stream=True, n=2).text))
    assert all(chunk["choices"][0]["finish_reason"] is None for chunk in chunks)
    assert last["error"].keys() == {"message", "type", "param", "code"}
    with pytest.raises(openai.APIError, match="broken"):
        list(scripted.sdk.chat.completions.create(model="scripted", messages=[user("Hi")], stream=True))


def test_the_sdks_stream_helper_rebuilds_the_whole_reply(api):
    fields = {"model": "org/tiny", "messages": [user("Hi")], "n": 2, "seed": 1, "max_tokens": 9, "logprobs": True}
    with api.sdk.chat.completions.stream(**fields) as stream:
        for _ in stream:
            pass
        rebuilt = stream.current_completion_snapshot.choices
    for ours, whole in zip(rebuilt, api.sdk.chat.completions.create(**fields).choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", whole.message.content)
        assert [entry.token for entry in ours.logprobs.content] == [entry.token for entry in whole.logprobs.content]
