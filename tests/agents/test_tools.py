"""The rows under "Tools", for a model that says what the test tells it to."""

import json
import shutil

import pytest

from manymodal.families.deepseek_v2.tool_template import marker
from tests.support import miniatures, tokenizers
from tests.support.http import content, error_of, serving, user
from tests.support.outside import shared
from tests.support.pictures import drawing, image_part
from tests.support.scripting import last_prompt, say, turn
from tests.support.tools import CITY, CLOCK, WEATHER, outcome, past_call, tagged, tool

TOOLS = [WEATHER, CLOCK]
OSLO = ("weather", '{"city": "Oslo"}')
TWO_CALLS = f"Let me see.\n{tagged('clock')}\n{tagged('weather', {'city': '北京'})}\n"
HISTORY = [
    user("Go"),
    turn(
        "assistant", "Looking", tool_calls=[past_call("weather", '{"city": "北京"}', "a"), past_call("clock", "", "b")]
    ),
    turn("tool", [{"type": "text", "text": "noon"}], tool_call_id="b"),
    turn("tool", "sunny", tool_call_id="a"),
]


def test_only_a_calls_first_delta_has_its_id_and_name(scripted):
    say(scripted, TWO_CALLS)
    chunks = scripted.stream(tools=TOOLS, max_tokens=300)
    first, second, third, fourth = [c for chunk in chunks for c in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert first == {"index": 0, "id": first["id"], "type": "function", "function": {"name": "clock", "arguments": ""}}
    assert second == {"index": 0, "function": {"arguments": "{}"}}
    assert (third["index"], fourth.keys()) == (1, {"index", "function"})
    assert third["id"] != first["id"]


def test_two_calls_leave_no_markup_in_the_content(scripted):
    say(scripted, TWO_CALLS)
    calls = [("clock", "{}"), ("weather", '{"city": "北京"}')]
    assert outcome(scripted, tools=TOOLS) == ("Let me see.", "", calls, "tool_calls")
    assert outcome(scripted, tools=TOOLS, parallel_tool_calls=False) == ("Let me see.", "", calls[:1], "tool_calls")
    assert outcome(scripted) == (TWO_CALLS, "", [], "stop")


def test_a_reply_of_calls_alone_has_null_content_and_each_choice_its_own_ids(scripted):
    say(scripted, tagged("clock"))
    messages = [choice["message"] for choice in scripted.chat(tools=TOOLS, n=2, max_tokens=99)["choices"]]
    assert [message["content"] for message in messages] == [None, None]
    assert messages[0]["tool_calls"][0]["id"] != messages[1]["tool_calls"][0]["id"]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_running_out_anywhere_inside_a_call_is_length(scripted, choice):
    tokens = say(scripted, tagged("weather", {"city": "Oslo"}))
    for limit in range(1, len(tokens), 3):
        assert outcome(scripted, tools=TOOLS, tool_choice=choice, max_tokens=limit)[3] == "length"


def test_a_stop_string_inside_a_streamed_call_is_length_too(scripted):
    say(scripted, tagged("weather", {"city": "Oslo"}))
    assert outcome(scripted, tools=TOOLS, tool_choice="required", stop="slo")[3] == "length"


def test_legacy_functions_get_one_function_call(scripted):
    say(scripted, TWO_CALLS)
    fields = {"functions": [tool["function"] for tool in TOOLS], "max_tokens": 300}
    (choice,) = scripted.chat(**fields)["choices"]
    assert choice["finish_reason"] == "function_call"
    assert choice["message"]["function_call"] == {"name": "clock", "arguments": "{}"}
    assert "tool_calls" not in choice["message"]
    *_, name, arguments, last = [chunk["choices"][0] for chunk in scripted.stream(**fields)]
    assert name["delta"]["function_call"] == {"name": "clock", "arguments": ""}
    assert (arguments["delta"], last["finish_reason"]) == ({"function_call": {"arguments": "{}"}}, "function_call")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "nope"}}}, "tool_choice", "nope"),
        ({"functions": [CLOCK["function"]], "function_call": {"name": "nope"}}, "function_call", "nope"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice", "required"),
        ({"tools": [CLOCK, CLOCK]}, "tools", "both named"),
        ({"tools": [{"type": "function"}]}, "tools", "name"),
        ({"tools": [CLOCK, tool("odd", CITY | {"not": CITY}, strict=True)]}, "tools", "'odd'"),
    ],
)
def test_tools_that_cannot_be_honoured_are_refused(scripted, fields, param, words):
    error = error_of(scripted.post(**fields))
    assert error["param"] == param
    assert words in error["message"]


def test_history_is_rendered_with_results_in_the_order_of_their_calls(scripted):
    scripted.chat(messages=HISTORY, tools=TOOLS)
    prompt = last_prompt(scripted)
    assert '{"name": "weather", "arguments": {"city": "北京"}}' in prompt
    assert prompt.index("sunny") < prompt.index("noon")


@pytest.mark.parametrize("template", [tokenizers.ALTERNATING, tokenizers.DROPS_LATER_SYSTEM], ids=["strict", "lax"])
def test_a_template_without_tools_gets_a_prompt_that_shows_them(scripted_model, tmp_path, template):
    folder = miniatures.text_model(tmp_path, tokenizer=tokenizers.byte_level(template))
    (folder / "config.json").write_text((folder / "config.json").read_text().replace(": 512", ": 2048"))
    with serving(scripted_model(folder)) as api:
        say(api, tagged("weather", {"city": "Oslo"}))
        cut_off = turn("assistant", None, tool_calls=[past_call("weather", '{"path": "a')])
        messages = [turn("system", "Be kind"), *HISTORY, cut_off, turn("tool", "bad JSON")]
        assert outcome(api, messages=messages, tools=TOOLS) == ("", "", [OSLO], "tool_calls")
        shown = ["Be kind", json.dumps(CITY, ensure_ascii=False), tagged("weather", {"city": "北京"}), "sunny", "noon"]
        places = [last_prompt(api).index(text) for text in (*shown, '{"path": "a', "bad JSON")]
        assert places == sorted(places)


@pytest.fixture
def published(scripted_model, tmp_path):
    """A reference checkpoint's own template and tokenizer."""

    def serve(name):
        return serving(scripted_model(shutil.copytree(shared(f"checkpoints/{name}"), tmp_path / name)))

    return serve


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3"])
def test_qwens_templates_show_the_tools_themselves(published, name):
    with published(name) as api:
        say(api, tagged("weather", {"city": "Oslo"}))
        assert outcome(api, messages=HISTORY, tools=TOOLS)[2] == [OSLO]
        assert "<tools>" in last_prompt(api)


@pytest.mark.parametrize("name", ["qwen-chat", "qwen2-moe"])
def test_the_older_qwens_speak_react(published, name):
    with published(name) as api:
        say(api, 'Thought: Ask.\nAction: weather\nAction Input: {"city": "Oslo"}\nObservation: made up')
        assert outcome(api, tools=TOOLS) == ("Ask.", "", [OSLO], "tool_calls")
        assert outcome(api, tools=TOOLS, stop="Observation:") == ("Ask.", "", [OSLO], "tool_calls")
        assert "weather: Call this tool to interact with the weather API" in last_prompt(api)
        say(api, " I now know the final answer\nFinal Answer: Sunny")
        assert outcome(api, messages=HISTORY, tools=TOOLS) == ("Sunny", "", [], "stop")
        assert last_prompt(api).endswith("\nObservation: sunny\nObservation: noon\nThought:")


def test_deepseek_uses_its_markers_in_every_round(published):
    def spelled(text):
        return "".join(marker(part) if index % 2 else part for index, part in enumerate(text.split("|")))

    call = '|tool calls begin||tool call begin|function|tool sep|weather\n```json\n{"city": "Oslo"}\n```'
    call += "|tool call end||tool calls end|"
    result = "|end of sentence||tool outputs begin||tool output begin|sunny|tool output end||tool outputs end|"
    one_round = [turn("assistant", None, tool_calls=[past_call(*OSLO)]), turn("tool", "sunny")]
    with published("deepseek-v2") as api:
        say(api, spelled(call))
        messages = [user("Go"), *one_round, turn("assistant", "Sun"), user("Again"), *one_round]
        assert outcome(api, messages=messages, tools=TOOLS) == ("", "", [OSLO], "tool_calls")
        assert "- `weather`:" in last_prompt(api)
        rounds = f"|User|Go|Assistant|{call}{result}Sun|end of sentence||User|Again|Assistant|{call}{result}"
        assert last_prompt(api).endswith(spelled(rounds))


def test_cogagent_sees_its_tools_and_results_beside_the_last_screenshot(scripted_model, miniature):
    with serving(scripted_model(miniature("chatglm"))) as api:
        api.model.engine.script = [
            *api.model.family.tokenizer.encode("OK"),
            api.model.family.controls.id_of("<|user|>"),
        ]
        first, *rest = HISTORY
        assert content(api.chat(messages=[user([image_part(drawing("red")), "Go"]), *rest], tools=TOOLS)) == "OK"
        assert all(text in last_prompt(api) for text in (first["content"], '"clock"', "sunny"))
