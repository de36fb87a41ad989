"""Tools, histories and reasoning controls reach the model whole, whatever its template makes of them."""

import json
import logging

import pytest

from manymodal.core.request import Chat, ImagePart, Message, ToolCall
from manymodal.dialects.chat_request import ChatBody
from manymodal.prompting.chat_template import ChatTemplate
from manymodal.prompting.discovery.markers import Markers
from tests.support import tokenizers
from tests.support.http import user
from tests.support.scripting import turn
from tests.support.syntaxes import DIALECTS, chatml, family_of, write_checkpoint
from tests.support.tools import CITY, CLOCK, past_call, tool

WEATHER = tool("weather", CITY, description="Looks out.")
TAGS = DIALECTS["tags"].template
TAG_CALLS = TAGS[TAGS.index("{% for call") : TAGS.index("{% endif %}{% endif %}<|im_end|>")]
WITH_DEFAULT = "{% if messages[0].role != 'system' %}<|im_start|>system\nBe [BRIEF].<|im_end|>\n{% endif %}"


def prompt_of(family, messages, **fields):
    (request,) = ChatBody.parse(json.dumps({"messages": messages, **fields}).encode()).translate()
    return family.build_inputs(request)


def shown(family, messages, **fields):
    return family.tokenizer.decode(prompt_of(family, messages, **fields).token_ids)[0]


def in_order(text, *words):
    places = [text.index(word) for word in words]
    return places == sorted(places)


def calling(*calls, text=None, **fields):
    return turn("assistant", text, tool_calls=list(calls), **fields)


OSLO, LIMA = (past_call("weather", json.dumps({"city": city}), f"call_{city}_0123456789") for city in ("Oslo", "Lima"))
SUN, RAIN = (turn("tool", text, tool_call_id=call["id"]) for text, call in (("Sunny", OSLO), ("Rainy", LIMA)))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_plain_tool_conversation_is_rendered_as_transformers_renders_it(speaking, dialect):
    family, arguments = speaking(dialect), {"city": "Oslo"}
    sent = [
        user("Go"),
        calling(past_call("weather", json.dumps(arguments), "abcdefghi"), text=""),
        turn("tool", "Sunny"),
    ]
    given = json.loads(json.dumps(sent))
    if dialect != "name, id and json":
        given[1]["tool_calls"][0]["function"]["arguments"] = arguments
    wanted = family.tokenizer.pretrained.apply_chat_template(
        given, [WEATHER], add_generation_prompt=True, tokenize=False
    )
    assert shown(family, sent, tools=[WEATHER]) == wanted


@pytest.mark.parametrize("dialect", DIALECTS)
def test_nothing_of_an_agents_history_is_lost(speaking, dialect):
    both = calling(OSLO, LIMA, text="Looking", reasoning_content="Musing")
    broken = calling(past_call("weather", '{"city": "Cairo'))
    messages = [user("Go"), turn("tool", "Stray"), both, RAIN, SUN, broken, turn("tool", "Bad")]
    prompt = shown(speaking(dialect), messages, tools=[CLOCK, tool("weather")])
    assert in_order(prompt, "clock", "Go", "Stray", "Musing", "Looking", "Oslo", "Sunny", "Rainy", "Cairo", "Bad")
    assert in_order(prompt, "Oslo", "Lima", "Rainy")


def test_a_template_that_takes_one_call_a_turn_gets_each_with_its_result(speaking):
    prompt = shown(speaking("bare json"), [user("Go"), calling(OSLO, LIMA), SUN, RAIN], tools=[WEATHER])
    assert in_order(prompt.partition("Go")[2], "Oslo", "Sunny", "Lima", "Rainy")


def test_a_template_that_forbids_the_user_after_a_result_still_takes_one(speaking):
    rule = "{% for m in messages if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
    rule += (
        "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Alternate') }}{% endif %}{% endfor %}"
    )
    prompt = shown(
        speaking(chatml(TAG_CALLS, before=rule)), [user("Go"), calling(OSLO), SUN, user("Stop")], tools=[CLOCK]
    )
    assert in_order(prompt, "<tool=weather>", "tool\nSunny", "user\nStop")


def test_a_template_that_shows_calls_but_no_tools_gets_them_in_its_own_syntax_after_its_own_system_text(speaking):
    family = speaking(chatml(TAG_CALLS.replace("<invoke>", "[GO]"), before=WITH_DEFAULT, tools=False))
    prompt = prompt_of(family, [user("Go [GO]"), calling(OSLO, reasoning_content="Musing"), SUN], tools=[WEATHER])
    text = family.tokenizer.decode(prompt.token_ids)[0]
    assert in_order(
        text, "Be [BRIEF].", "Looks out.", "[GO]\n<tool=tool name>\n<arg=parameter>", "[MUSE]Musing", "tool\nSunny"
    )
    markers = [family.controls.id_of(marker) for marker in ("[BRIEF]", "[GO]")]
    assert list(map(prompt.token_ids.count, markers)) == [1, 2]  # the user's is text


def test_the_fallback_keeps_the_system_text_and_the_reasoning_and_asks_for_an_answer(speaking):
    family = speaking(WITH_DEFAULT + tokenizers.DROPS_LATER_SYSTEM + "{# <think></think> #}")
    prompt = shown(family, [user("Go"), calling(OSLO, reasoning_content="Musing"), SUN], tools=[WEATHER])
    assert in_order(
        prompt,
        "Be [BRIEF].",
        "Looks out.",
        "answer from it",
        "<think>\nMusing\n</think>",
        "<tool_response>\nSunny",
    )


def test_a_syntax_that_cannot_be_worked_out_gets_the_fallback_and_a_log_line(tmp_path, caplog):
    template = chatml("{% for call in m.tool_calls %}{{ call.function.arguments.values() | join(' ') }}{% endfor %}")
    with caplog.at_level(logging.WARNING):
        family = family_of(write_checkpoint(tmp_path, template))
    assert "No syntax for tool calls" in caplog.text
    prompt = shown(family, [user("Go"), calling(OSLO), SUN], tools=[WEATHER])
    assert prompt.count("Looks out.") == 1
    assert in_order(prompt, "Sunny", "answer my question from this result")
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}' in prompt


def test_calls_that_a_template_leaves_out_are_named(speaking):
    prompt = prompt_of(speaking(chatml("")), [user("Go"), calling(OSLO), SUN], tools=[WEATHER])
    assert prompt.notices == (("unseen", "tool_calls"),)


def test_a_template_may_want_its_tools_in_the_system_turn(speaking):
    template = chatml("", tools=False).replace("{{ m.content }}{% else", "{{ m.content }}{{ m.tools }}{% else")
    prompt = shown(speaking(template), [user("Go"), calling(OSLO), SUN], tools=[WEATHER])
    assert prompt.startswith("<|im_start|>system\n" + json.dumps([WEATHER["function"]], ensure_ascii=False))
    assert in_order(prompt.partition("Go")[2], "Oslo", "tool\nSunny")


@pytest.mark.parametrize(
    ("fields", "level"),
    [
        ({}, "medium"),
        ({"reasoning_effort": "high"}, "high"),
        ({"reasoning": {"effort": "minimal"}}, "low"),
        ({"reasoning_effort": "xhigh"}, "high"),
        ({"reasoning_effort": "none"}, "low"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "vast"}}, "vast"),
    ],
)
def test_an_effort_reaches_the_template_as_the_nearest_level_that_it_knows(speaking, fields, level):
    assert f"Effort: {level}<" in shown(speaking("channels"), [user("Go")], **fields)


def test_a_template_that_refuses_a_level_gets_another(speaking):
    rule = "{% if reasoning_effort | default('none') not in ['none', 'high'] %}{{ raise_exception('No') }}{% endif %}"
    family = speaking(chatml("", before=rule + "Level {{ reasoning_effort }}."))
    assert [shown(family, [user("Go")], reasoning_effort=x)[:11] for x in ("low", "none")] == [
        "Level high.",
        "Level none.",
    ]


@pytest.mark.parametrize("switch", ["thinking", "enable_thinking"])
def test_asking_for_reasoning_turns_on_a_template_that_has_it_off(speaking, switch):
    family = speaking(chatml("", before=f"{{% if {switch} %}}Ponder.{{% endif %}}"))
    asked = [{}, {"reasoning_effort": "none"}, {"reasoning_effort": "high"}, {"thinking_token_budget": 9}]
    asked.append({"enable_thinking": True})
    assert ["Ponder" in shown(family, [user("Go")], **fields) for fields in asked] == [False, False, True, True, True]


EACH_PART = "{% for part in m.content %}{{ part.text or 'SLOT' }}{% endfor %}"


@pytest.mark.parametrize(
    ("in_a_result", "is_moved"),
    [
        (EACH_PART.replace("SLOT", "<image>"), False),
        (EACH_PART.replace("SLOT", ""), True),
        ("{{ m.content | string }}", True),
        ("{{ raise_exception('Only text.') }}", True),
    ],
)
def test_a_tools_picture_is_shown_even_if_the_template_has_no_place_for_it_in_a_result(speaking, in_a_result, is_moved):
    content = (
        "{% if m.content is string %}{{ m.content }}{% elif m.role == 'tool' %}"
        f"{in_a_result}{{% else %}}{EACH_PART.replace('SLOT', '<image>')}{{% endif %}}"
    )
    family = speaking(
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        f"{content}{TAG_CALLS}<|im_end|>{{% endfor %}}<|im_start|>assistant\n"
    )
    calls = (ToolCall("a", "weather", "{}"), ToolCall("b", "weather", "{}"))
    results = Message("tool", ("Sunny", ImagePart("", ""))), Message("tool", ("Rainy",))
    chat = Chat((Message("user", ("Go",)), Message("assistant", (), tool_calls=calls), *results), (WEATHER,))
    text = family.render(family.with_tools_shown(chat))
    assert text.count("<image>") == 1 and "'type'" not in text
    assert in_order(text, "Sunny", *(("Rainy", "<image>") if is_moved else ("<image>", "Rainy")))


def test_a_vision_template_that_takes_the_system_message_only_as_text_still_gets_one(speaking):
    source = (
        "{% for m in messages %}{{ m.role }}: {% if m.role == 'system' %}{{ m.content | trim }}{% else %}"
        f"{EACH_PART}{{% endif %}};{{% endfor %}}"
    )
    controls = speaking("tags").controls
    template = ChatTemplate({"default": source}, {}, controls, Markers([], set(), None), takes_media=True)
    chat = Chat((Message("system", ("Be brief.",)), Message("user", ("Go", ImagePart("", "")))))
    assert template.render(chat) == "system: Be brief.;user: GoSLOT;"
