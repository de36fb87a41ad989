"""Of a schema that is not strict, all that can be enforced is, and the rest is named."""

import copy
import itertools
import random

import jsonschema
import pytest

from manymodal.constraints.cache import GrammarCache
from manymodal.constraints.lenient import enforceable_part
from manymodal.dialects.formats import ResponseFormat
from tests.support.grammars import allowed_values, record

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
A_OR_B = {"type": "object", "properties": {"a": WHOLE, "b": WHOLE}}


@pytest.fixture
def grammars():
    return GrammarCache(None, 0, frozenset())


@pytest.mark.parametrize(
    ("schema", "left_out", "good", "bad"),
    [
        ({"type": "array", "items": TEXT, "uniqueItems": True, "maxItems": 2}, ["uniqueItems"], [["a", "b"]], [[1]]),
        ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}, [], [[2, 1], []], [[1, 1]]),
        (TEXT | {"format": "file-path", "maxLength": 2}, ["format"], ["/a"], ["abc"]),
        (TEXT | {"format": "uri-reference"}, ["format"], ["../a"], [1]),
        (WHOLE | {"format": "int32"}, [], [1], ["1"]),
        (TEXT | {"pattern": r"^([ab])\1!$"}, ["pattern"], ["aa!"], ["cc!", "aa"]),
        (TEXT | {"pattern": r"^\p{Nonsense}$", "minLength": 1}, ["pattern"], ["a"], [""]),
        (TEXT | {"pattern": "(", "format": "cuid"}, ["pattern", "format"], ["a"], [1]),
        (TEXT | {"nullable": True, "enum": ["a"]}, [], ["a", None], ["b"]),
        ({"allOf": [WHOLE], "nullable": True}, [], [1, None], ["b"]),
        (WHOLE | {"minimum": 1, "exclusiveMinimum": True, "maximum": None}, [], [2], [1]),
        ({"properties": {"a": WHOLE | {"required": True}}}, [], [{"a": 1}], [{}]),
        ({"$ref": "#/$defs/absent"}, ["$ref"], [1], []),
        ({"$ref": "other.json#/a", "type": "integer"}, ["$ref"], [1], ["a"]),
        ({"$id": "Tree", "type": "array", "items": {"$ref": "Tree"}}, [], [[[], [[]]]], [[1]]),
        ({"$ref": "#leaf", "$defs": {"a": WHOLE | {"$anchor": "leaf"}}}, [], [1], ["a"]),
        ({"oneOf": [WHOLE, {"type": "number", "maximum": 3}]}, ["oneOf"], [7, 0.5], [7.5, "a"]),
        ({"oneOf": [WHOLE, TEXT]}, [], [7, "a"], [None]),
        (WHOLE | {"not": {"const": 1}}, ["not"], [2], ["a"]),
        (A_OR_B | {"if": {"required": ["a"]}, "then": {"required": ["c"]}}, ["if", "then"], [{"a": 1, "c": 1}], [1]),
        (A_OR_B | {"dependentRequired": {"a": ["b"]}}, ["dependentRequired"], [{"a": 1, "b": 1}], [{"a": ""}]),
        (A_OR_B | {"unevaluatedProperties": False}, [], [{"b": 1}], [{"c": 1}]),
        (A_OR_B | {"minProperties": 2}, ["minProperties"], [{"a": 1, "b": 1}], [{"a": ""}]),
        (A_OR_B | {"propertyNames": {"maxLength": 1}}, ["propertyNames.maxLength"], [{"a": 1}], [{"a": ""}]),
        (
            {"patternProperties": {"^a": WHOLE, "b$": TEXT}, "additionalProperties": False},
            ["patternProperties"],
            [{"a": 1}],
            [],
        ),
        ({"type": "array", "items": WHOLE, "contains": {"const": 1}}, ["contains"], [[1]], [["a"]]),
        ({"type": "STRING"}, [], ["a"], [1]),
        ({"type": "file"}, ["type"], ["a"], []),
        (TEXT | {"maxLength": 2**53 - 1, "minLength": 1.0}, [], ["a"], [""]),
        ({"type": "number", "minimum": 5e-324, "maximum": 1.7e308}, ["minimum"], [1], ["a"]),
        (WHOLE | {"minimum": 2, "maximum": 1}, ["maximum"], [2], [1]),
        (TEXT | {"enum": []}, ["enum"], ["a"], [1]),
        ({"anyOf": [{"not": {}}, WHOLE]}, [], [1], ["a"]),
    ],
)
def test_only_what_cannot_be_enforced_is_left_out(grammars, schema, left_out, good, bad):
    schema = {"$schema": "https://json-schema.org/draft-07/schema", **record(v=schema)}
    sent = copy.deepcopy(schema)
    part, names = enforceable_part(schema, grammars)
    assert (schema, names) == (sent, tuple(f"properties.v.{name}" for name in left_out))
    assert allowed_values(part, [{"v": value} for value in good + bad] + [{}]) == [{"v": value} for value in good]


def test_a_reference_into_a_union_survives_its_rewriting():
    schema = record(a={"anyOf": [{"not": {}}, TEXT, WHOLE]}, b={"$ref": "#/properties/a/anyOf/1"})
    assert allowed_values(schema, [{"a": 1, "b": "x"}, {"a": 1, "b": 1}]) == [{"a": 1, "b": "x"}]


def test_unique_items_from_a_short_list_are_enforced_exactly():
    schema = {"type": "array", "items": {"$ref": "#/$defs/a"}, "uniqueItems": True, "minItems": 1}
    schema["$defs"] = {"a": {"anyOf": [{"enum": ["x", 1]}, {"const": True}, WHOLE | {"minimum": 1, "maximum": 2}]}}
    arrays = [list(one) for length in range(5) for one in itertools.product(["x", 1, 2, True], repeat=length)]
    valid = [one for one in arrays if one and len(set(map(repr, one))) == len(one)]
    assert repr(allowed_values(schema, arrays)) == repr(valid)
    assert all(map(jsonschema.Draft202012Validator(schema).is_valid, valid))


def test_any_object_gives_a_schema_that_compiles(grammars):
    chance = random.Random(0)
    keywords = """type properties items prefixItems required enum const anyOf oneOf allOf not $ref $defs $id pattern
        patternProperties propertyNames additionalProperties minimum maximum multipleOf minItems maxItems maxLength
        format uniqueItems nullable discriminator unevaluatedItems minProperties"""
    leaves = [None, True, False, 0, -1, 2, 0.5, 1e300, 10**400, "", "array", "string", "#", "#/items", "[", ["a"], []]

    def junk(depth):
        return {keyword: value(depth) for keyword in chance.sample(keywords.split(), chance.randrange(6))}

    def value(depth):
        shapes = [lambda: junk(depth - 1), lambda: [value(depth - 1), junk(depth - 1)], lambda: {"a": junk(depth - 1)}]
        return chance.choice(shapes)() if depth and chance.random() < 0.5 else chance.choice(leaves)

    for _ in range(300):
        part, _ = enforceable_part(junk(2), grammars)
        assert allowed_values(part, []) == []


def test_a_sound_schema_is_compiled_once_however_often_it_comes(grammars, monkeypatch):
    tried, compiles = [], grammars.compiles
    monkeypatch.setattr(grammars, "compiles", lambda source: tried.append(source) or compiles(source))
    schema = record(only_here=TEXT | {"description": "Long. " * 999, "format": "isbn"})
    first, again = (enforceable_part(schema, grammars) for _ in range(2))
    assert first == again
    assert [len(source) < 200 for source in tried] == [True]
    assert enforceable_part(record(too_late=TEXT), grammars, deadline=0) == ({"type": "object"}, ("*",))


@pytest.mark.parametrize(("said", "strict"), [({}, True), ({"strict": None}, True), ({"strict": False}, False)])
def test_a_format_is_strict_unless_it_says_otherwise(said, strict):
    for fields in ({"json_schema": {"schema": TEXT, **said}}, {"schema": TEXT, **said}):
        assert ResponseFormat(type="json_schema", **fields).translate("format").strict == strict
