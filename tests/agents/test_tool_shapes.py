"""Tools in another dialect's shape, tools that a conversation changes, and custom tools."""

import json
import re

import pytest

from tests.agents.routes import CHAT, MESSAGES, RESPONSES, ROUTES, refusal, scripted_server, send, shown
from tests.support.http import data_events, user
from tests.support.scripting import last_prompt, say, turn
from tests.support.tools import CITY, CLOCK, WEATHER, tagged

IGNORED = "x-manymodal-ignored-tools"
PATCH = {"type": "custom", "custom": {"name": "patch"}}


@pytest.fixture(scope="module")
def scripted(tiny_text):
    yield from scripted_server(tiny_text)


def flat(name, **fields):
    return {"type": "function", "name": name, **fields}


def offered(prompt):
    return [name for name in ("ant", "bee", "cow") if f'"{name}"' in prompt]


@pytest.mark.parametrize("route", ROUTES)
def test_every_shape_of_tool_gives_the_same_prompt(scripted, route):
    want, _ = shown(scripted, CHAT, [user("Go")], tools=[WEATHER])
    for tool in (
        WEATHER,
        flat("weather", parameters=CITY),
        flat("weather", input_schema=CITY),
        {"name": "weather", "inputSchema": CITY},
        {"type": "custom", "name": "weather", "input_schema": CITY},
        {"type": "function", "function": {"name": "weather", "input_schema": CITY}},
        {"type": "function", "function": {"name": "weather", **CITY}},
        {"type": "function", "function": {"name": "weather"}, "parameters": CITY},
    ):
        assert shown(scripted, route, [user("Go")], tools=[tool])[0] == want
    torn = flat("weather", parameters=CITY, input_schema={"type": "object"})
    assert "two different schemas" in refusal(scripted, route, [user("Go")], tools=[torn])


def test_an_input_schema_is_enforced_and_so_is_strict_beside_the_function(api):
    tool = {"type": "function", "function": {"name": "weather", "input_schema": CITY}}
    reply = api.chat(tools=[tool], tool_choice={"type": "tool", "name": "weather"}, max_tokens=99)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["city"] in ("Oslo", "北京")
    impossible = {"type": "function", "function": {"name": "x", "parameters": {"type": "colour"}}}
    assert api.post(tools=[impossible | {"strict": True}]).status_code == 400


@pytest.mark.parametrize("route", ROUTES)
def test_tools_that_only_a_provider_can_run_are_named(scripted, route):
    tools = [{"type": "web_search"}, flat("ant"), {"type": "a b"}, flat("bee", allowed_callers=["programmatic"])]
    prompt, headers = shown(scripted, route, [user("Go")], tools=tools, stream=True)
    assert (offered(prompt), headers[IGNORED]) == (["ant"], "web_search, a?b, bee")


def test_allowed_tools_may_list_hosted_ones(scripted):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "web_search"}]}
    assert not offered(shown(scripted, RESPONSES, [user("Go")], tools=[flat("ant")], tool_choice=choice)[0])
    choice["mode"] = "required"
    assert "hosted" in refusal(scripted, RESPONSES, [user("Go")], tools=[flat("ant")], tool_choice=choice)


def test_items_add_and_withdraw_tools_for_the_rest_of_a_stored_conversation(scripted):
    added = {"type": "additional_tools", "role": "developer", "tools": [flat("ant"), flat("bee"), {"type": "shell"}]}
    say(scripted, tagged("bee"))
    response = send(scripted, RESPONSES, [added, user("Go")], tools=[flat("ant")], max_output_tokens=99)
    assert (response.json()["output"][0]["name"], response.headers[IGNORED]) == ("bee", "shell")
    first = send(scripted, RESPONSES, [added, user("Go")]).json()["id"]
    for change, left in (
        ({"remove": [flat("ant")], "add": [{"definition": flat("cow")}]}, ["bee", "cow"]),
        ({"replace": [{"reference": flat("ant")}]}, ["ant"]),
    ):
        items = [{"type": "configuration_update", "tools": change}, user("And?")]
        assert offered(shown(scripted, RESPONSES, items, previous_response_id=first)[0]) == left
    found = {"type": "tool_search_output", "tools": [{"type": "namespace", "name": "farm", "tools": [flat("cow")]}]}
    assert offered(shown(scripted, RESPONSES, [user("Go"), found])[0]) == ["cow"]


def test_an_update_sets_the_format_and_the_effort(api, thinking):
    update = {"type": "configuration_update", "text": {"format": {"type": "json_schema", "schema": CITY}}}
    (message,) = send(api, RESPONSES, [update, user("Go")], max_output_tokens=99).json()["output"]
    assert json.loads(message["content"][0]["text"]).keys() == {"city"}
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    assert shown(thinking, RESPONSES, [update, user("Go")], reasoning={"effort": "high"})[0].endswith("</think>\n\n")


def test_blocks_add_and_withdraw_tools(scripted):
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "ant"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "bee"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "bee"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "cow"}}},
    ]
    tools = [{"name": "ant"}, {"name": "bee", "input_examples": [{"hive": 9}]}]
    prompt, _ = shown(scripted, MESSAGES, [user("Go"), turn("system", changes)], tools=tools)
    assert (offered(prompt), "hive" in prompt) == (["bee", "cow"], True)


def test_a_namespaces_description_is_counted_before_it_is_copied(scripted):
    space = {"type": "namespace", "name": "a", "description": "x" * 9999, "tools": [flat(f"t{n}") for n in range(999)]}
    assert "counts for each tool" in refusal(scripted, RESPONSES, [user("Go")], tools=[space])


def test_a_chats_custom_call_is_the_same_whole_streamed_and_replayed(scripted):
    say(scripted, tagged("patch", {"input": "+ 北京\n"}), tagged("clock"), tagged("patch", {"input": "- b"}))
    fields = {"tools": [PATCH, CLOCK], "max_tokens": 200}
    (choice,) = scripted.chat(**fields)["choices"]
    streamed = {}
    for event in data_events(scripted.post(stream=True, **fields).text)[:-1]:
        for delta in json.loads(event)["choices"][0]["delta"].get("tool_calls", []):
            call = streamed.setdefault(delta["index"], {"type": delta.get("type")})
            for key, piece in delta[call["type"]].items():
                call[key] = call.get(key, "") + piece
    calls = [{"type": call["type"], **call[call["type"]]} for call in choice["message"]["tool_calls"]]
    assert (calls, choice["finish_reason"]) == (list(streamed.values()), "tool_calls")
    assert [call.get("input") for call in calls] == ["+ 北京\n", None, "- b"]
    scripted.chat(messages=[user("Go"), choice["message"], turn("tool", "ok")], max_tokens=1)
    assert '{"input": "+ 北京\\n"}' in last_prompt(scripted)


def test_a_custom_tools_regex_is_enforced_and_another_grammar_is_named(api):
    def call(syntax, definition, **fields):
        layout = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
        return api.post(tools=[{"type": "custom", "custom": {"name": "patch", "format": layout}}], **fields)

    (forced,) = call("regex", "a[0-9]{2}|b", tool_choice=PATCH, max_tokens=99).json()["choices"][0]["message"][
        "tool_calls"
    ]
    assert re.fullmatch("a[0-9]{2}|b", forced["custom"]["input"])
    assert call("lark", 'start: "a"').headers["x-manymodal-unenforced"] == "patch: grammar"
