"""Whatever a model that writes at random is allowed to write must read back as valid calls or a valid answer."""

import json

import pytest
from jsonschema import Draft202012Validator, FormatChecker

from manymodal.core.errors import InvalidRequest
from tests.support.syntaxes import DIALECTS, PLANNED, Babbler, reply_of
from tests.support.tools import CLOCK, tool

SHORT = {"type": "string", "maxLength": 4}
STOP = {"type": "object", "properties": {"at": SHORT, "two words": {"type": "boolean"}}, "required": ["at"]}
SCHEMAS = {
    "scalars": {
        "properties": {
            "word": {"type": "string", "minLength": 2, "maxLength": 5},
            "code": {"type": "string", "pattern": "^[a-c]\\d$"},
            "count": {"type": "integer", "minimum": 2, "maximum": 9},
            "day": {"type": "string", "format": "date"},
            "sure": {"const": True},
        },
        "required": ["word", "count"],
    },
    "unions": {
        "properties": {
            "maybe": {"type": ["string", "null"], "maxLength": 4},
            "either": {
                "anyOf": [{"type": "string", "maxLength": 3}, {"type": "integer", "minimum": 10, "maximum": 12}]
            },
            "whole": {"type": ["string", "integer"], "maxLength": 3},
            "pick": {"enum": ["a b", 5, None]},
            "many": {"anyOf": [SHORT, {"type": "array", "items": {"enum": ["x"]}, "minItems": 1, "maxItems": 2}]},
        },
        "required": ["maybe", "either", "whole", "pick", "many"],
    },
    "references": {
        "$defs": {"Stop": STOP, "Unit": {"type": "string", "enum": ["C", "F"]}},
        "properties": {
            "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "minItems": 1, "maxItems": 2},
            "unit": {"$ref": "#/$defs/Unit"},
            "next": {"anyOf": [{"$ref": "#/$defs/Stop"}, {"type": "null"}]},
        },
        "required": ["stops", "unit"],
    },
    "a map": {"additionalProperties": {"enum": [1, 2]}},
}
PLAN = tool("plan", {"type": "object", "properties": {key: {"const": value} for key, value in PLANNED.items()}})
ANSWER = {"type": "object", "properties": {"name": {"enum": ["Bo"]}, "age": {"const": 4}}, "required": ["name", "age"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}}

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


def check(calls, schema):
    for name, arguments in calls:
        wanted = {"type": "object", **schema} if name == "fill" else {"const": {}}
        Draft202012Validator(wanted, format_checker=FormatChecker()).validate(json.loads(arguments))


@every_dialect
@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_a_forced_call_fits_its_schema(speaking, dialect, schema):
    family, finished = speaking(dialect), 0
    for seed in range(8):
        tools = [tool("fill", {"type": "object", **schema}, strict=True)]
        text, _, calls, reason = reply_of(
            family, Babbler(family, seed), tools=tools, tool_choice="required", max_tokens=900
        )
        if reason == "stop":
            assert (text, bool(calls)) == ("", True)
            check(calls, schema)
            finished += 1
    assert finished >= 4


@every_dialect
def test_a_strict_call_among_free_text_fits_its_schema(speaking, dialect):
    family, schema = speaking(dialect), SCHEMAS["scalars"]
    tools = [tool("fill", {"type": "object", **schema}, strict=True), CLOCK]
    wish = DIALECTS[dialect].call.replace("plan", "fill")
    replies = [reply_of(family, Babbler(family, seed, wish), tools=tools, max_tokens=600) for seed in range(4)]
    finished = [calls for _, _, calls, reason in replies if reason == "stop"]
    assert any(finished)
    for calls in finished:
        check([call for call in calls if call[0] == "fill"], schema)


@every_dialect
def test_a_model_may_reason_before_a_named_call_or_a_format(speaking, dialect):
    family, thought = speaking(dialect), DIALECTS[dialect].thought
    named = {"tools": [PLAN, CLOCK], "tool_choice": {"type": "function", "function": {"name": "clock"}}}
    assert reply_of(family, Babbler(family, 0, thought), **named) == ("", "Hm.", [["clock", "{}"]], "stop")
    for wish, reasoning in (thought, "Hm."), ("No", ""):
        text, *rest = reply_of(family, Babbler(family, 0, wish), response_format=FORMAT)
        assert (json.loads(text), rest) == ({"name": "Bo", "age": 4}, [reasoning, [], "stop"])


@every_dialect
def test_with_tools_and_a_format_the_model_chooses(speaking, dialect):
    family, fields = speaking(dialect), {"tools": [PLAN], "response_format": FORMAT, "parallel_tool_calls": False}
    opener = {"channels": "<|channel|>final<|message|>", "framed answer": "<|say|>"}.get(dialect, "")
    answer = '{"name": "Bo", "age": 4}'
    assert reply_of(family, Babbler(family, 0, opener + answer), **fields) == (answer, "", [], "stop")
    wish = DIALECTS[dialect].second or DIALECTS[dialect].call
    text, _, calls, reason = reply_of(family, Babbler(family, 0, wish), **fields)
    assert (text, [name for name, _ in calls], reason) == ("", ["plan"], "stop")


@every_dialect
def test_tool_choice_none_keeps_a_willing_model_from_calling(speaking, dialect):
    family, wish = speaking(dialect), (DIALECTS[dialect].second or DIALECTS[dialect].call)
    engine = Babbler(family, 0, wish)
    assert reply_of(family, engine, tools=[PLAN], tool_choice="none", max_tokens=200)[2] == []
    assert not family.tokenizer.decode(engine.written)[0].startswith(wish[:50])


@every_dialect
def test_a_budget_closes_the_reasoning_in_the_models_own_markers(speaking, dialect):
    family, opened = speaking(dialect), DIALECTS[dialect].thought.replace("Hm.", "abcdefghijklmnop")
    text, reasoning, _, reason = reply_of(
        family, Babbler(family, 0, opened), thinking_token_budget=3, guided_choice=["y"]
    )
    assert (text, reasoning, reason) == ("y", "abc", "stop")


def test_a_model_with_channels_cannot_reason_again_after_its_budget(speaking):
    family, closed = speaking("channels"), "<|channel|>analysis<|message|>ab<|end|><|start|>assistant"
    wish = closed + "<|channel|>analysis<|message|>cd<|im_end|>"
    assert reply_of(family, Babbler(family, 0, wish), max_tokens=99)[1] == "abcd"
    assert reply_of(family, Babbler(family, 0, wish), max_tokens=99, thinking_token_budget=2)[1] == "ab"


@pytest.mark.parametrize(
    ("dialect", "header"), [("channels", "<|channel|>final<|message|>"), ("framed answer", "<|say|>")]
)
def test_a_format_begins_with_the_models_own_header(speaking, dialect, header):
    family = speaking(dialect)
    engine = Babbler(family, 0, "y")
    assert reply_of(family, engine, guided_choice=["y"])[0] == "y"
    assert family.tokenizer.decode(engine.written)[0] == header + "y"


def test_a_shape_that_tags_cannot_express_is_refused_only_if_strict(speaking):
    family, schema = speaking("tags"), {"type": "object", "minProperties": 1}
    with pytest.raises(InvalidRequest, match=r"'fill'.*minProperties"):
        reply_of(family, Babbler(family, 0), tools=[tool("fill", schema, strict=True)])
    wish = "<invoke>\n<tool=fill>\n<arg=a>\nb\n</arg>\n</tool>\n</invoke><|im_end|>"
    fields = {"tools": [tool("fill", schema)], "tool_choice": "required"}
    assert reply_of(family, Babbler(family, 0, wish), **fields)[2] == [["fill", '{"a": "b"}']]


@pytest.mark.parametrize(
    "dialect", ["tags", "key and value tags", "lines", "markers for quotes", "markers that begin alike"]
)
@pytest.mark.parametrize(
    "limits", [{"maxLength": 2000}, {"minLength": 1, "maxLength": 255}, {"pattern": "Rue", "maxLength": 500}]
)
def test_a_valid_call_in_the_templates_own_spelling_is_never_steered(speaking, dialect, limits):
    properties = {"city": {"type": ["string", "null"], **limits}, "days": {"type": "integer"}, "zip": SHORT}
    properties |= {"tags": {"type": "array", "items": SHORT}, "late": {"type": "boolean"}}
    family, wish = speaking(dialect), DIALECTS[dialect].call + "<|im_end|>"
    wish = wish.replace("['a', 'b']", '["a", "b"]') if dialect != "tags" else wish
    engine = Babbler(family, 0, wish)
    tools = [tool("plan", {"type": "object", "properties": properties}, strict=True)]
    ((_, arguments),) = reply_of(family, engine, tools=tools, tool_choice="required")[2]
    assert json.loads(arguments) == PLANNED
    assert engine.written == family.tokenizer.encode(wish)[: len(engine.written)]


def test_with_no_marker_a_call_is_told_from_any_object(speaking):
    family, fields = speaking("bare json"), {"tools": [PLAN], "response_format": {"type": "json_object"}}
    call = DIALECTS["bare json"].second.partition(";")[0]
    assert reply_of(family, Babbler(family, 0, call), **fields)[2] == [
        ["plan", json.dumps(PLANNED, ensure_ascii=False)]
    ]
    assert reply_of(family, Babbler(family, 0, '{"name": "plan", "a": 1}'), **fields)[0] == '{"name": "plan", "a": 1}'
