"""The rows under "Responses API"."""

import json
import threading

import openai
import pytest

from manymodal.server import generation
from tests.support.http import error_of, user, validate
from tests.support.pictures import data_url, drawing, image_part
from tests.support.scripting import last_prompt, say, turn
from tests.support.tools import CITY, WEATHER, named_events, past_call, tagged

FLAT = {"type": "function", **WEATHER["function"]}
EVERYTHING = f"<think>Hm</think>Let me see.{tagged('weather', {'city': 'Oslo'})}{tagged('weather', {'city': '北京'})}"


def post(api, **fields):
    return api.http.post("/v1/responses", json={"model": api.model.name, "input": "Hello", **fields})


def respond(api, **fields):
    response = post(api, **fields)
    assert response.status_code == 200, response.text
    validate(response.json(), "Response")
    return response.json()


def stream(api, **fields):
    events = named_events(post(api, stream=True, **fields).text)
    for event in events:
        validate(event, "ResponseStreamEvent")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def text_of(response):
    return response["output"][-1]["content"][0]["text"]


def test_every_item_and_part_is_added_before_its_deltas_and_done_in_full(thinking):
    say(thinking, EVERYTHING)
    first, *events, last = stream(thinking, tools=[FLAT])
    assert (first["type"], last["type"]) == ("response.created", "response.completed")
    output = last["response"]["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call", "function_call"]
    for index, item in enumerate(output):
        added, *middle, done = [event for event in events if event.get("output_index") == index]
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert added["item"].get("call_id") == item.get("call_id")
        assert (middle[0]["type"] == "response.content_part.added") == ("content" in item)
        whole = item["content"][0]["text"] if "content" in item else item["arguments"]
        assert "".join(event.get("delta", "") for event in middle) == whole
    usage = last["response"]["usage"]
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]
    assert usage == respond(thinking, tools=[FLAT])["usage"]
    assert thinking.http.get(f"/v1/responses/{last['response']['id']}").json() == last["response"]


def test_a_stream_ends_incomplete_or_failed_when_it_does_not_complete(scripted):
    say(scripted, "Hello there", RuntimeError("broken"))
    short = stream(scripted, max_output_tokens=1)[-1]
    assert (short["type"], short["response"]["output"][0]["status"]) == ("response.incomplete", "incomplete")
    assert short["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    failed = stream(scripted)[-1]
    assert failed["type"] == "response.failed"
    assert "broken" in failed["response"]["error"]["message"]


def test_replayed_items_with_missing_and_null_fields_give_the_prompt_of_the_chat(thinking):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Go"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "content": None},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking"}]},
        {"type": "function_call", "id": None, "status": None, "call_id": "1", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "sunny"},
    ]
    respond(thinking, input=items, tools=[FLAT])
    prompt = last_prompt(thinking)
    reply = turn("assistant", "Looking", reasoning_content="Hm", tool_calls=[past_call("weather", "{}")])
    thinking.chat(messages=[user("Go"), reply, turn("tool", "sunny")], tools=[WEATHER])
    assert prompt == last_prompt(thinking)


def test_instructions_and_a_developer_message_make_one_system_turn(scripted):
    respond(scripted, instructions="First", input=[turn("developer", "Second"), user("Hi"), turn("developer", "Late")])
    assert last_prompt(scripted).startswith("<|im_start|>system\nFirst\n\nSecond<|im_end|>\n<|im_start|>user\nHi")
    assert "Late" in last_prompt(scripted)


def test_a_response_is_stored_by_default_and_continued_without_its_instructions(scripted):
    first = respond(scripted, input="One", instructions="Old rules")
    second = respond(scripted, input="Two", previous_response_id=first["id"])
    assert scripted.sdk.responses.retrieve(first["id"]).output_text == "Hello there"
    scripted.sdk.responses.delete(first["id"])
    with pytest.raises(openai.NotFoundError):
        scripted.sdk.responses.retrieve(first["id"])
    respond(scripted, input="Three", previous_response_id=second["id"])
    prompt = last_prompt(scripted)
    reply = turn("assistant", "Hello there")
    scripted.chat(messages=[user("One"), reply, user("Two"), reply, user("Three")])
    assert prompt == last_prompt(scripted)
    respond(scripted, input=[user("One"), {"type": "item_reference", "id": second["output"][0]["id"]}, user("Two")])
    assert "assistant\nHello there" in last_prompt(scripted)


def test_history_that_is_not_there_is_an_error(scripted):
    for missing in ("resp_none", respond(scripted, store=False)["id"]):
        error = error_of(post(scripted, previous_response_id=missing, stream=True))
        assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")
    assert error_of(post(scripted, input=[{"type": "item_reference", "id": "msg_x"}]))["param"] == "input[0]"


def test_namespaces_are_flattened_custom_tools_mapped_and_hosted_ones_reported(scripted):
    tools = [
        {"type": "namespace", "name": "a", "tools": [{"type": "function", "name": "x"}]},
        {"type": "function", "name": "x"},
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]
    say(scripted, tagged("a__x"), tagged("patch", {"input": "+ a\n"}))
    assert post(scripted, tools=tools).headers["x-manymodal-ignored-tools"] == "web_search"
    spaced, custom = stream(scripted, tools=tools)[-1]["response"]["output"]
    assert (spaced["name"], spaced["namespace"]) == ("x", "a")
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "+ a\n")
    result = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "applied"}
    respond(scripted, tools=tools, input=[user("Go"), spaced, custom, result], max_output_tokens=1)
    assert all(text in last_prompt(scripted) for text in ('"a__x", "arguments"', '{"input": "+ a\\n"}', "applied"))


def test_a_long_wait_is_filled_with_in_progress_events(scripted, monkeypatch):
    monkeypatch.setattr(generation, "PING_SECONDS", 0.05)
    say(scripted, gate := threading.Event(), "Hello")
    threading.Timer(0.5, gate.set).start()
    assert [event["type"] for event in stream(scripted)[1:4]] == ["response.in_progress"] * 3


def test_a_flat_tool_choice_and_a_format_are_enforced(api):
    (call,) = respond(api, tools=[FLAT], tool_choice={"type": "function", "name": "weather"})["output"]
    layout = {"format": {"type": "json_schema", "name": "x", "schema": CITY}}
    assert json.loads(call["arguments"]).keys() == json.loads(text_of(respond(api, text=layout))).keys() == {"city"}


def test_an_image_gives_the_answer_and_scores_of_the_chat(api):
    picture = drawing("red")
    parts = [{"type": "input_image", "image_url": data_url(picture)}, {"type": "input_text", "text": "What?"}]
    fields = {"model": "vision", "temperature": 0, "top_logprobs": 2}
    response = respond(api, input=[user(parts)], max_output_tokens=8, **fields)
    chat = api.chat(messages=[user([image_part(picture), "What?"])], logprobs=True, **fields)
    assert text_of(response) == chat["choices"][0]["message"]["content"]
    assert response["output"][0]["content"][0]["logprobs"][0] == chat["choices"][0]["logprobs"]["content"][0]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": "7" * 600}, "input"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"input": [user([{"type": "input_file", "file_id": "f"}])]}, "input[0].content[0]"),
        ({"input": [{"type": "computer_call"}]}, "input[0]"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tools": [FLAT | {"padding": "x" * (1 << 20)}]}, "tools"),
        ({"tools": [FLAT], "tool_choice": {"type": "web_search"}}, "tool_choice"),
    ],
)
def test_refusals_name_the_field(scripted, fields, param):
    assert error_of(post(scripted, **fields))["param"] == param
