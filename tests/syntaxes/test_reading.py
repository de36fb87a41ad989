"""Replies in each dialect, whose syntax the server has only the template to learn from."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manymodal.core.events import Text, Usage
from manymodal.core.request import Chat, Message
from manymodal.parsing.calls.argument_types import Expected
from manymodal.parsing.calls.reader import ReplyReader
from manymodal.parsing.lexemes import lexemes
from tests.support.http import serving
from tests.support.scripting import say
from tests.support.syntaxes import DIALECTS, PLANNED, Babbler, chatml, family_of, reply_of, write_checkpoint
from tests.support.tools import CLOCK, outcome, tool

TYPES = {"city": "string", "days": "integer", "zip": "string", "tags": "array", "late": "boolean"}
TOOLS = [tool("plan", {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}), CLOCK]

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


def read(family, written, **fields):
    text, reasoning, calls, _ = reply_of(family, Babbler(family, 0, written + "<|im_end|>"), **fields)
    return text, reasoning, [(name, json.loads(arguments)) for name, arguments in calls]


@every_dialect
def test_a_call_after_reasoning_is_read_whole_and_streamed(scripted_model, folder_of, dialect):
    with serving(scripted_model(folder_of(DIALECTS[dialect].template))) as api:
        say(api, DIALECTS[dialect].thought + DIALECTS[dialect].call)
        text, reasoning, ((name, arguments),), reason = outcome(api, tools=TOOLS, max_tokens=900)
        assert (text, reasoning, name, json.loads(arguments), reason) == ("", "Hm.", "plan", PLANNED, "tool_calls")


@pytest.mark.parametrize("dialect", [name for name, dialect in DIALECTS.items() if dialect.second])
def test_parallel_calls(speaking, dialect):
    family, written = speaking(dialect), DIALECTS[dialect].second
    assert read(family, written, tools=TOOLS) == ("", "", [("plan", PLANNED), ("clock", {})])
    assert read(family, written, tools=TOOLS, parallel_tool_calls=False) == ("", "", [("plan", PLANNED)])


@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name != "channels"])
def test_a_call_that_is_undeclared_or_cut_off_comes_back_as_text(speaking, dialect):
    family, written = speaking(dialect), DIALECTS[dialect].call
    assert read(family, written, tools=[CLOCK]) == (written, "", [])
    cut = written.partition("Rue")[0]
    assert read(family, written, tools=TOOLS, max_tokens=len(family.tokenizer.encode(cut))) == (cut, "", [])


@pytest.mark.parametrize("dialect", [name for name in DIALECTS if not name.startswith(("bare", "channels"))])
def test_text_may_come_before_a_call(speaking, dialect):
    assert read(speaking(dialect), "One moment.\n" + DIALECTS[dialect].call, tools=TOOLS) == (
        "One moment.",
        "",
        [("plan", PLANNED)],
    )


@pytest.mark.parametrize("dialect", ["bare json", "bare python"])
def test_with_no_marker_a_call_that_the_text_only_quotes_is_no_call(speaking, dialect):
    written = "You would write " + DIALECTS[dialect].call
    assert read(speaking(dialect), written, tools=TOOLS) == (written, "", [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "  two\n\nlines\n", "  two\n\nlines\n"),
        ({"type": "string"}, "close it with </arg>, so", "close it with </arg>, so"),
        ({"type": "string"}, "", ""),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"anyOf": [{"enum": ["None", "Low"]}, {"type": "null"}]}, "None", "None"),
        ({"type": "integer"}, '"3"', 3),
        ({"type": "number"}, "-1.5e2", -150),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/$defs/Flag"}, "False", False),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "object"}, "{'a': [None, '</arg>']}", {"a": [None, "</arg>"]}),
        ({}, "[1]", [1]),
        ({}, "1 more", "1 more"),
    ],
)
def test_a_value_between_tags_gets_its_type_from_the_schema(speaking, schema, written, value):
    tools = [tool("set", {"type": "object", "properties": {"to": schema}, "$defs": {"Flag": {"type": "boolean"}}})]
    call = f"<invoke>\n<tool=set>\n<arg=to>\n{written}\n</arg>\n</tool>\n</invoke>"
    assert read(speaking("tags"), call, tools=tools)[2] == [("set", {"to": value})]


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        ("string", "1.10", "1.10"),
        ("string", r"'it\'s\n\u00e9 \ud83d\ude00 \d'", "it's\né 😀 \\d"),
        ("string", '"""a, b=")"\n"""', 'a, b=")"\n'),
        ("boolean", "'true'", True),
        ("array", "[{'a': None}, -2]", [{"a": None}, -2]),
        ("string", "open('secret').read()", None),
        ("integer", "1 + 1", None),
        ("array", "[" * 500 + "]" * 500, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_python_argument_is_a_literal_or_no_call(speaking, kind, written, value):
    tools = [tool("set", {"type": "object", "properties": {"to": {"type": kind}}})]
    calls = read(speaking("python"), f"<|calls|>[set(to={written})]<|/calls|>", tools=tools)[2]
    assert calls == ([] if value is None else [("set", {"to": value})])


def test_a_call_may_lack_its_outer_marker_or_the_reasonings_closer(speaking):
    family, call = speaking("tags"), DIALECTS["tags"].call
    assert read(family, call.removeprefix("<invoke>\n"), tools=TOOLS) == ("", "", [("plan", PLANNED)])
    assert read(family, "[MUSE]Hm." + call, tools=TOOLS)[::2] == ("", [("plan", PLANNED)])
    assert read(family, "[MUSE]Hm." + call + " or not", tools=TOOLS)[::2] == ("", [])


def test_a_model_that_begins_calls_for_ever_is_not_read_again_for_each(speaking, monkeypatch):
    written, values, expected_of = "<invoke>\n<tool=plan>\n<arg=city>\nx\n" * 1000, [], Expected.of
    monkeypatch.setattr(Expected, "of", lambda *given: values.append(1) or expected_of(*given))
    structure = speaking("tags")._syntax.plan(Chat((Message("user", ("Go",)),), tuple(TOOLS)), None, "")
    assert pieces_read(structure, [written], cut_short=True) == [(Text, written)]
    assert len(values) < 20_000


def test_a_forgotten_tag_does_not_put_markup_into_an_argument(speaking):
    written = "<invoke>\n<tool=plan>\n<arg=city>\nOslo\n<arg=days>\n3\n</arg>\n</invoke>\n"
    written += "<invoke>\n<tool=plan>\n<arg=city>\nLima\n</tool>\n</invoke>"
    calls = [("plan", {"city": "Oslo", "days": 3}), ("plan", {"city": "Lima"})]
    assert read(speaking("tags"), written, tools=TOOLS) == ("", "", calls)


@pytest.mark.parametrize(
    ("calls", "written"),
    [
        ("<go>{{ f | tojson(sort_keys=true) }}</go>", '<go>{"arguments": {"days": 3}, "name": "plan"}</go>'),
        ("```call\n{{ f | tojson(indent=2) }}\n```", '```call\n{"name": "plan", "arguments": {"days": 3}}\n```'),
        (
            '<f n="{{ f.name }}">{% for k, v in f.arguments | items %}<a k="{{ k }}" v="{{ v }}"/>{% endfor %}</f>',
            '<f n="plan"><a k="days" v="3"/></f>',
        ),
        ("\u27e6{{ loop.index }}:{{ f.name }}\u27e7{{ f.arguments | tojson }}", '\u27e641:plan\u27e7{"days": 3}'),
    ],
)
def test_further_ways_to_write_a_call(speaking, calls, written):
    family = speaking(chatml("{% for call in m.tool_calls %}{% set f = call.function %}" + calls + "{% endfor %}"))
    assert read(family, written, tools=TOOLS) == ("", "", [("plan", {"days": 3})])


OPENS_REPLY = "{% if add_generation_prompt %}<|im_start|>assistant\n"
ALWAYS = "<|mull|>{{ m.reasoning_content }}<|/mull|>"
SAID = "{% if m.reasoning_content %}<say>{{ m.content }}</say>{% else %}{{ m.content }}{% endif %}"


@pytest.mark.parametrize(
    ("parts", "prefilled", "written"),
    [
        ({"thought": ALWAYS}, "<|mull|>", "Hm.<|/mull|>Sun."),
        ({"thought": "", "text": "{{ m.content.split('<|/mull|>')[-1] }}"}, "", "<|mull|>Hm.<|/mull|>Sun."),
        ({"thought": ""}, "<think>\n", "Hm.\n</think>\nSun."),
        ({"thought": ""}, "{% if enable_thinking is false %}<|mull|><|/mull|>{% endif %}", "<|mull|>Hm.<|/mull|>Sun."),
        ({}, "[MUSE][/MUSE]", "[MUSE]Hm.[/MUSE]Sun."),
        ({"text": SAID}, "", "[MUSE]Hm.[/MUSE]<say>Sun.</say>"),
    ],
)
def test_reasoning_markers_are_found_wherever_the_template_has_them(speaking, parts, prefilled, written):
    template = chatml("", **parts).replace(OPENS_REPLY, OPENS_REPLY + prefilled)
    assert read(speaking(template, ("<|mull|>",)), written) == ("Sun.", "Hm.", [])


NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>final<|message|>Sun.", ("Sun.", "Hm.", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("{}", "", [])),
        (" to=functions.clock<|channel|>commentary json<|message|>{}", ("", "", [("clock", {})])),
        ("<|channel|>analysis to=functions.clock<|message|>", ("", "", [("clock", {})])),
        (
            f"<|channel|>commentary<|message|>Wait.{NEXT}<|channel|>commentary to=functions.clock json<|message|>{{}}",
            ("Wait.", "", [("clock", {})]),
        ),
        (f"<|channel|>commentary<|message|>First.{NEXT}<|channel|>final<|message|>Last.", ("First.\n\nLast.", "", [])),
        ("<|channel|>commentary to=browser.open<|message|>{}", ("{}", "", [])),
        ("<|channel|>fin", ("", "", [])),
    ],
)
def test_channels(speaking, written, expected):
    assert read(speaking("channels"), written, tools=TOOLS) == expected


def test_a_frame_around_the_answer_is_taken_away(speaking):
    family = speaking("framed answer")
    assert read(family, "[MUSE]Hm.[/MUSE]<|say|>Sun.<|/say|>") == ("Sun.", "Hm.", [])
    assert read(family, "<|say|>Wait.<|/say|>" + DIALECTS["framed answer"].call, tools=TOOLS)[::2] == (
        "Wait.",
        [("plan", PLANNED)],
    )
    begun = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Su", "prefix": True}]
    assert read(family, "n.<|/say|>", messages=begun) == ("n.", "", [])


def test_a_frame_that_the_template_only_asks_for_counts_only_after_reasoning(speaking):
    family = speaking(chatml("", thought="", before="Reason in <think></think>, and reply in <answer></answer>."))
    assert read(family, "<think>Hm.</think>\n<answer>Use </answer> tags.</answer>\n") == (
        "Use </answer> tags.",
        "Hm.",
        [],
    )
    assert read(family, "<answer>XML</answer>") == ("<answer>XML</answer>", "", [])


@pytest.mark.parametrize(
    "body", ['[{"name": "clock", "arguments": {}}]', '{"name": "clock", "arguments": {}}', "[clock()]", "clock()"]
)
def test_a_template_that_writes_no_calls_is_told_by_its_markers(speaking, body):
    family = speaking(chatml("", before="Begin calls with <|function_call_start|>. <|function_call_end|>"))
    assert read(family, f"<|function_call_start|>{body}<|function_call_end|>", tools=TOOLS) == ("", "", [("clock", {})])


def test_a_response_template_names_the_markers_that_the_chat_template_does_not(tmp_path):
    folder = write_checkpoint(tmp_path, chatml("", thought=""), ["<|a|>", "<|b|>", "<|c|>", "<|d|>"])
    fields = {
        "thinking": {"open": "<|a|>", "close": "<|b|>"},
        "tool_calls": {"open_pattern": r"\s*<\|c\|>", "close": "<|d|>"},
    }
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"response_template": {"start_anchor": "assistant\n", "fields": fields}}))
    written = '<|a|>Hm.<|b|><|c|>{"name": "clock"}<|d|>'
    assert read(family_of(folder), written, tools=TOOLS) == ("", "Hm.", [("clock", {})])


def pieces_read(structure, pieces, cut_short):
    reader = ReplyReader(structure)
    events = [event for piece in pieces if not reader.done for event in reader.feed(piece, Usage())]
    events += reader.feed("", Usage(), final=True, cut_short=cut_short)
    kinds = itertools.groupby(events, type)
    return [(kind, "".join(getattr(event, "text", None) or event.name for event in run)) for kind, run in kinds]


@every_dialect
@settings(max_examples=60)
@given(data=st.data(), cut_short=st.booleans(), strict=st.booleans())
def test_where_the_output_is_cut_makes_no_difference(speaking, dialect, data, cut_short, strict):
    spoken = DIALECTS[dialect]
    parts = list(
        lexemes(spoken.thought + "<|say|>So<|/say|>" * (dialect == "framed answer") + (spoken.second or spoken.call))
    )
    for _ in range(data.draw(st.integers(0, 3))):
        start = data.draw(st.integers(0, len(parts)))
        parts[start : start + data.draw(st.integers(0, 9))] = data.draw(
            st.lists(st.sampled_from(parts or [""]), max_size=2)
        )
    tools = (*TOOLS, tool("other", strict=strict))
    structure = speaking(dialect)._syntax.plan(Chat((Message("user", ("Go",)),), tools), None, "")
    text = "".join(parts)
    assert pieces_read(structure, text, cut_short) == pieces_read(structure, [text], cut_short)
