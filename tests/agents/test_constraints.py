"""What is enforced while decoding. The weights are random, so only the constraint can make these replies right."""

import datetime
import enum
import json
import re
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from manymodal.constraints import matcher
from manymodal.core.prompt import Prompt
from manymodal.dialects.chat_request import ChatBody
from tests.models.test_conformance import PARTS
from tests.support import miniatures, tokenizers
from tests.support.http import content, error_of, serving, user
from tests.support.running import load
from tests.support.scripting import turn
from tests.support.tiers import EACH_FAMILY
from tests.support.tools import CITY, CLOCK, WEATHER, outcome, token_id, tool


def in_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def brief(api):
    """A bias that makes a random model close its strings and brackets."""
    return {"logit_bias": {token_id(api, mark): 4 for mark in '"}]'}, "max_tokens": 400}


@pytest.mark.parametrize("model_type", EACH_FAMILY)
def test_every_family_obeys_a_schema_and_a_forced_call(miniature, model_type):
    with serving(load(miniature(model_type), dtype="float32")) as api:
        media = [PARTS[kind](0) for kind in api.model.family.input_kinds if kind != "text"]
        messages = [user([*media, "Hi"])]
        text, _, _, reason = outcome(api, messages=messages, **in_schema(CITY))
        assert (json.loads(text)["city"] in ("Oslo", "北京"), reason) == (True, "stop")
        text, _, ((name, arguments),), reason = outcome(
            api, messages=messages, tools=[CLOCK, WEATHER], tool_choice=named("weather")
        )
        assert (text, name, reason) == ("", "weather", "tool_calls")
        jsonschema.validate(json.loads(arguments), CITY)


def test_json_object_is_an_object_with_bounded_whitespace(api):
    spaces = {token_id(api, " "): 6, token_id(api, "\n"): 6, token_id(api, '"'): 9, token_id(api, "}"): 5}
    for seed in range(4):
        text, _, _, reason = outcome(api, response_format={"type": "json_object"}, logit_bias=spaces, seed=seed)
        assert text.startswith("{")
        assert not re.search(r"\s{22}", text)
        assert reason == "length" or isinstance(json.loads(text), dict)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None"


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        tuple[Colour, bool, None],
        dict[Colour, bool],
        dict[Annotated[str, pydantic.Field(pattern="^k[0-9]$")], bool],
        tuple[datetime.datetime, datetime.time, datetime.date],
        Annotated[list[Annotated[str, pydantic.Field(max_length=3)]], pydantic.Field(min_length=2, max_length=3)],
        tuple[uuid.UUID, pydantic.UUID4, pydantic.IPvAnyAddress, pydantic.SecretStr],
    ],
    ids=range(7),
)
def test_pydantics_schemas_are_enforced(api, kind):
    model = pydantic.create_model("Answer", value=(kind, ...))
    choices = api.chat(**in_schema(model.model_json_schema()), **brief(api), n=3, seed=0)["choices"]
    finished = [choice["message"] for choice in choices if choice["finish_reason"] == "stop"]
    assert finished
    for message in finished:
        model.model_validate_json(message["content"])
        assert message["refusal"] is None


@pytest.mark.parametrize(
    "value",
    [
        {"anyOf": [{"not": {}}, {"type": "boolean"}]},
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
        {"type": "array", "items": [{"const": 1}, {"type": "boolean"}], "minItems": 2, "maxItems": 2},
        {"type": "string", "format": "starts_with", "pattern": "^ab.{0,3}$"},
        {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]{1,5}@[a-z]{2}\.[a-z]{2}$"},
        {"type": "integer", "minimum": -1.7976931348623157e308, "maximum": 9007199254740991},
        {"$ref": "#/definitions/city"},
        {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]},
    ],
    ids=range(8),
)
def test_the_quirks_of_generated_schemas_are_enforced(api, value):
    schema = {"type": "object", "properties": {"value": value}, "required": ["value"], "definitions": {"city": CITY}}
    text, _, _, reason = outcome(api, **in_schema(schema), **brief(api))
    assert reason == "stop"
    jsonschema.Draft7Validator(schema).validate(json.loads(text))


def test_properties_come_in_their_declared_order(api):
    names = ["reasoning", "answer", "zebra", "apple"]
    schema = {"type": "object", "properties": {name: {"type": "boolean"} for name in names}, "required": sorted(names)}
    assert list(json.loads(outcome(api, **in_schema(schema))[0])) == names


def test_an_answer_that_is_cut_short_is_never_called_stop(api):
    assert outcome(api, **in_schema(CITY), max_tokens=3)[3] == "length"
    assert outcome(api, **in_schema(CITY), stop="city")[3] == "length"
    assert outcome(api, **in_schema(CITY), stop_token_ids=[token_id(api, ":")])[3] == "length"
    assert json.loads(outcome(api, **in_schema(CITY), logit_bias={2: 100}, ignore_eos=True)[0]).keys() == {"city"}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        (in_schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (
            in_schema({"type": "array", "contains": CITY, "x-guidance": {"lenient": True}}),
            "response_format",
            "contains",
        ),
        (in_schema({"type": "strnig"}), "response_format", "strnig"),
        (in_schema({"type": "string", "format": "isbn"}), "response_format", "isbn"),
        (in_schema({"$ref": "#/$defs/absent"}), "response_format", "absent"),
        (in_schema({"type": "integer", "minimum": 2, "maximum": 1}), "response_format", "minimum"),
        (in_schema({"$ref": "#"}), "response_format", "no text"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "no 'schema'"),
        ({"guided_regex": "(a"}, "guided_regex", "unclosed"),
        ({"guided_grammar": "start: missing"}, "guided_grammar", "missing"),
        ({"guided_regex": "a", **in_schema(CITY)}, "response_format", "one output format"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structured_outputs", "structural_tag"),
        ({"messages": [user("Hi"), turn("assistant", "{", prefix=True)], "guided_json": CITY}, "guided_json", "begun"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(api, fields, param, words):
    error = error_of(api.post(stream=True, **fields))
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize(
    ("kind", "definition", "pattern"),
    [
        ("regex", r" [a-c]{3}-\d\d\n", r" [a-c]{3}-\d\d\n"),
        ("choice", ["yes", "yes, but", "北京", "<|im_end|>"], r"yes|yes, but|北京|<\|im_end\|>"),
        ("grammar", 'root ::= "(" root ")" | "x"', r"\(*x\)*"),
        ("grammar", 'start: "a" DIGIT\nDIGIT: /[0-9]/', r"a\d"),
        ("json", '{"enum": [1, 2]}', "[12]"),
    ],
)
def test_vllms_fields_work_on_both_routes(api, kind, definition, pattern):
    for fields in ({f"guided_{kind}": definition}, {"structured_outputs": {kind: definition}}):
        fields |= {"max_tokens": 200, "seed": 0, "n": 4}
        texts = [choice["message"]["content"] for choice in api.chat(**fields)["choices"]]
        texts += [choice["text"] for choice in api.complete(**fields)["choices"]]
        assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_a_sentencepiece_model_keeps_the_spaces_of_its_format(tmp_path):
    with serving(load(miniatures.text_model(tmp_path, tokenizer=tokenizers.sentencepiece_like()))) as api:
        for text in (" Hello there", "Hello 北京"):
            assert outcome(api, guided_choice=[text])[0] == text


def test_a_long_forced_text_is_written_whole(api):
    text = "Hello there, 北京! " * 20
    assert outcome(api, guided_choice=[text], max_tokens=400)[::3] == (text, "stop")


def test_required_gives_valid_calls_and_then_ends(api):
    for seed in range(6):
        text, _, calls, reason = outcome(api, tools=[WEATHER, CLOCK], tool_choice="required", seed=seed)
        assert (text, bool(calls), reason) == ("", True, "tool_calls")
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), CITY if name == "weather" else {"const": {}})


def test_a_forced_calls_arguments_are_streamed_as_they_come(api):
    chunks = api.stream(tools=[WEATHER], tool_choice=named("weather"), max_tokens=99)
    assert sum("tool_calls" in chunk["choices"][0]["delta"] for chunk in chunks) > 5


def test_none_bars_a_call_that_the_model_wants_to_make(api):
    eager = {"tools": [CLOCK], "logit_bias": {token_id(api, "<tool_call>"): 100}, "max_tokens": 9}
    assert "<tool_call>" in outcome(api, **eager)[0]
    assert "<tool_call>" not in outcome(api, **eager, tool_choice="none")[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [tool("weather", CITY, strict=True)]},
        {
            "tools": [tool("weather", CITY, strict=True), CLOCK],
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("weather")]}},
        },
    ],
)
def test_a_strict_tool_may_be_left_alone_but_is_called_correctly(api, fields):
    assert outcome(api, **fields, logit_bias={2: 100}) == ("", "", [], "stop")
    eager = {token_id(api, "<tool_call>"): 100}
    _, _, ((_, arguments),), reason = outcome(api, **fields, logit_bias=eager, parallel_tool_calls=False)
    jsonschema.validate(json.loads(arguments), CITY)
    assert reason == "tool_calls"


@pytest.mark.parametrize("opening", ["", " ", "Thought: so\n"])
def test_a_strict_react_call_is_held_to_its_schema_however_it_opens(miniature, opening):
    family = load(miniature("qwen2")).family
    family._own_calls = None
    (request,) = ChatBody(messages=[user("Hi")], tools=[tool("weather", CITY, strict=True)]).translate()
    start = family.build_generate_kwargs(request, Prompt([9])).constraint.grammar.matcher
    for arguments, is_allowed in (('{"city": "Oslo"}', True), ('{"town": 1}', False)):
        ids = family.tokenizer.encode(f"{opening}Action: weather\nAction Input: {arguments}")
        assert (start.deep_copy().try_consume_tokens(ids) == len(ids)) == is_allowed


def test_with_tools_and_a_schema_the_model_may_call_or_answer(api):
    fields, opener = {"tools": [tool("clock", strict=True)], **in_schema(CITY)}, token_id(api, "<tool_call>")
    assert outcome(api, **fields, logit_bias={opener: 100}, parallel_tool_calls=False)[2] == [("clock", "{}")]
    text, _, calls, reason = outcome(api, **fields, logit_bias={token_id(api, "{"): 100})
    assert (json.loads(text).keys(), calls, reason) == ({"city"}, [], "stop")


def test_a_grammar_is_compiled_once_and_holds_up_no_other_stream(tiny_text, monkeypatch):
    compiling, may_finish, compiled, real = threading.Event(), threading.Event(), [], matcher.LLMatcher

    def slow(*arguments, **options):
        compiled.append(arguments)
        compiling.set()
        assert may_finish.wait(20)
        return real(*arguments, **options)

    monkeypatch.setattr(matcher, "LLMatcher", slow)
    with serving(load(tiny_text)) as api, ThreadPoolExecutor() as pool:
        waiting = pool.submit(api.chat, guided_regex="ab")
        assert compiling.wait(20)
        assert api.stream(ignore_eos=True)[-1]["choices"][0]["finish_reason"] == "length"
        may_finish.set()
        assert content(waiting.result()) == content(api.chat(guided_regex="ab")) == "ab"
    assert len(compiled) == 1
