"""The rows under "Messages API", mostly through Anthropic's SDK."""

import itertools
import json
import re

import anthropic
import pytest

from tests.support.http import serving, user
from tests.support.pictures import data_url, drawing, image_part
from tests.support.running import load
from tests.support.scripting import last_prompt, say, turn
from tests.support.tools import CITY, WEATHER, named_events, past_call, tagged, token_id

TOOL = {"name": "weather", "input_schema": CITY}
CACHED = {"cache_control": {"type": "ephemeral"}}


def client(api, **options):
    return anthropic.Anthropic(
        base_url=api.url,
        max_retries=0,
        **(options or {"api_key": "none"}),
        http_client=anthropic.DefaultHttpxClient(verify=False),
    ).messages


def body(api, **fields):
    return {"model": api.model.name, "max_tokens": 200, "messages": [user("Hello")], **fields}


def create(api, **fields):
    """The whole message, which must be what the SDK makes of the stream."""
    extra = {"seed": 1, **fields.pop("extra", {})}
    whole = client(api).create(**body(api, **fields), extra_body=extra)
    with client(api).stream(**body(api, **fields), extra_body=extra) as stream:
        streamed = stream.get_final_message()
    blocks = [[b.model_dump(exclude={"id"}, exclude_none=True) for b in m.content] for m in (whole, streamed)]
    assert blocks[0] == blocks[1]
    assert (whole.stop_reason, whole.stop_sequence) == (streamed.stop_reason, streamed.stop_sequence)
    assert whole.usage.output_tokens == streamed.usage.output_tokens
    return whole


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def test_either_header_carries_the_key(scripted_model):
    with serving(scripted_model(), api_key="secret") as api:
        for options in ({"api_key": "secret"}, {"auth_token": "secret"}):
            assert client(api, **options).create(**body(api)).content[0].text == "Hello there"
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client(api, api_key="wrong").count_tokens(model="scripted", messages=[user("Hi")])
        assert refusal.value.body["error"]["type"] == "authentication_error"


def test_count_tokens_agrees_with_usage_and_cached_tokens_count_once(tiny_text):
    with serving(load(tiny_text)) as api:
        fields = {"system": [text("Be brief. " * 4, **CACHED)], "tools": [TOOL | CACHED], "messages": [user("Hi")]}
        fields["thinking"] = {"type": "enabled", "budget_tokens": 1024}
        counted = client(api).count_tokens(model="tiny", **fields).input_tokens
        cold, warm = (create(api, **fields, max_tokens=2, metadata={"user_id": "u"}).usage for _ in range(2))
        assert (cold.input_tokens, cold.cache_read_input_tokens) == (counted, 0)
        assert warm.input_tokens + warm.cache_read_input_tokens == counted > 16 >= warm.input_tokens


def test_a_stream_has_the_named_events_in_order(thinking):
    say(thinking, "<think>Hm</think>Let me see.", tagged("weather", {"city": "北京"}))
    events = named_events(thinking.http.post("/v1/messages", json=body(thinking, tools=[TOOL], stream=True)).text)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    names = [name for name, _ in itertools.groupby(event["type"] for event in events)]
    assert names == ["message_start", *block * 3, "message_delta", "message_stop"]
    assert events[-4]["delta"] == {"type": "input_json_delta", "partial_json": '{"city": "北京"}'}
    assert events[-2]["delta"] == {"stop_reason": "tool_use", "stop_sequence": None}
    thought, words, call = create(thinking, tools=[TOOL]).content
    assert (thought.thinking, words.text, call.name, call.input) == ("Hm", "Let me see.", "weather", {"city": "北京"})


@pytest.mark.parametrize("arguments", ["{'city': 1}", '{"city": "a\nb"}', "the sky"])
def test_react_arguments_that_are_not_json_stream_as_an_object(scripted_model, miniature, arguments):
    with serving(scripted_model(miniature("qwen"))) as api:
        say(api, f"Action: weather\nAction Input: {arguments}")
        assert create(api, tools=[TOOL]).content[0].input in ({"arguments": arguments}, {"city": "a\nb"})


def test_each_way_to_end_has_its_stop_reason(scripted):
    say(scripted, "Hello there")
    assert create(scripted).stop_reason == "end_turn"
    assert create(scripted, max_tokens=1).stop_reason == "max_tokens"
    stopped = create(scripted, stop_sequences=["never", " th"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("Hello", "stop_sequence", " th")
    say(scripted, "Hello", RuntimeError("broken"))
    with pytest.raises(anthropic.APIStatusError, match="broken"):
        list(client(scripted).create(**body(scripted), stream=True))


def test_blocks_give_the_prompt_of_the_chat(thinking):
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "北京"}}
    reply = [{"type": "thinking", "thinking": "Hm", "signature": ""}, text("Looking"), use]
    result = [{"type": "tool_result", "tool_use_id": "1", "content": [text("sunny")]}, text("Thanks")]
    create(thinking, system="Rules", tools=[TOOL], messages=[user("Go"), turn("assistant", reply), user(result)])
    prompt = last_prompt(thinking)
    reply = turn("assistant", "Looking", reasoning_content="Hm", tool_calls=[past_call("weather", '{"city":"北京"}')])
    messages = [turn("system", "Rules"), user("Go"), reply, turn("tool", "sunny"), user("Thanks")]
    thinking.chat(messages=messages, tools=[WEATHER])
    assert prompt == last_prompt(thinking)


def test_a_last_assistant_turn_is_continued_and_thinking_can_be_disabled(thinking):
    create(thinking, messages=[user("Go"), turn("assistant", "The answer is")])
    assert last_prompt(thinking).endswith("assistant\nThe answer is")
    create(thinking, thinking={"type": "disabled"})
    assert last_prompt(thinking).endswith("</think>\n\n")


def test_claude_codes_second_turn_hits_the_prefix_cache(tiny_text):
    def usage(api, stamp, messages):
        system = [text(f"x-anthropic-billing-header: cch={stamp};"), text("You are an agent. " * 4)]
        return api.http.post("/v1/messages", json=body(api, system=system, messages=messages, max_tokens=1)).json()[
            "usage"
        ]

    use = turn("assistant", [{"type": "tool_use", "id": "1", "name": "look", "input": {}}])
    one_round = [use, user([{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]), turn("system", "Reminder")]
    with serving(load(tiny_text)) as api:
        first = usage(api, "a1", [user("Go"), *one_round])["input_tokens"]
        assert usage(api, "b2", [user("Go"), *one_round * 2])["cache_read_input_tokens"] > first - 16


def test_tool_choice_strict_tools_and_formats_are_enforced(api):
    eager = {"logit_bias": {token_id(api, "<tool_call>"): 100}}
    one = {"disable_parallel_tool_use": True}
    for tool, choice in (
        (TOOL, {"type": "tool", "name": "weather"}),
        (TOOL, {"type": "any", **one}),
        (TOOL | {"strict": True}, {"type": "auto", **one}),
    ):
        message = create(api, tools=[tool], tool_choice=choice, extra=eager)
        assert (message.stop_reason, message.content[0].input.keys()) == ("tool_use", {"city"})
    barred = create(api, tools=[TOOL], tool_choice={"type": "none"}, extra=eager, max_tokens=9)
    assert "<tool_call>" not in barred.content[0].text
    formatted = create(api, output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert json.loads(formatted.content[0].text).keys() == {"city"}


def test_an_image_gives_the_answer_of_the_chat(api):
    picture = drawing("red")
    source = {"type": "base64", "media_type": "image/png", "data": data_url(picture).partition(",")[2]}
    message = create(api, model="vision", messages=[user([{"type": "image", "source": source}])], max_tokens=8)
    chat = api.chat(model="vision", messages=[user([image_part(picture)])], seed=1)
    assert message.content[0].text == chat["choices"][0]["message"]["content"]


def test_a_prompt_that_is_too_long_is_refused_in_anthropics_words_and_can_be_counted(scripted):
    messages = [user("7" * 600)]
    counted = client(scripted).count_tokens(model="scripted", messages=messages).input_tokens
    response = scripted.http.post("/v1/messages", json=body(scripted, messages=messages, stream=True))
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {counted} tokens > 512 maximum"}
    assert (response.status_code, response.json()) == (400, {"type": "error", "error": error})


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "absent"}, 404, "absent"),
        ({"max_tokens": None}, 400, "max_tokens"),
        ({"messages": [user([{"type": "document", "source": {"type": "base64", "data": "AA"}}])]}, 400, r"content\[0"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "nope"}}, 400, "nope"),
    ],
)
def test_every_refusal_is_in_anthropics_envelope(scripted, fields, status, words):
    response = scripted.http.post("/v1/messages", json=body(scripted, **fields))
    assert (response.status_code, response.json()["type"]) == (status, "error")
    assert re.search(words, response.json()["error"]["message"])


def test_anthropics_own_tools_are_left_out_and_reported(scripted):
    response = scripted.http.post("/v1/messages", json=body(scripted, tools=[{"type": "web_search_20250305"}]))
    assert response.headers["x-manymodal-ignored-tools"] == "web_search_20250305"
