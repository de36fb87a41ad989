"""Patterns mean what they do in JavaScript, both in JSON and in strings that are written without quotes."""

import datetime
import ipaddress
import itertools
import random
import re

import pytest

from manymodal.constraints.raw_strings import raw_string_terminal
from tests.support.grammars import allowed_texts, allowed_values, narrowed


def allowed_raw(schema, texts):
    return allowed_texts(f"start: VALUE\nVALUE: {raw_string_terminal(narrowed(schema))}", texts)


def allowed_both_ways(schema, texts):
    found = allowed_raw(schema := {"type": "string", **schema}, texts)
    assert allowed_values(schema, texts) == found
    return found


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\w\d$", ["a1", "_0"], ["é1", "a٣"]),
        (r"^\W\D$", ["é٣"], ["a-", "-1"]),
        (r"^\s$", ["\ufeff", "\u00a0", "\n"], ["\u0085", "\u200b"]),
        (r"^[^\S\n]$", [" ", "\u3000"], ["\n", "a"]),
        (r"^.$", ["😀", '"', "\\"], ["\n", "\r", "\u2028", "ab"]),
        (r"^[^]a[]?$", ["\na"], ["a", "aaa"]),
        (r"^a\/b/\-\<$", ["a/b/-<"], ["a\\/b/-<"]),
        (r"^\u00e9\uD83D\uDE00\u{1F601}\xe9$", ["é😀😁é"], ["é😀é"]),
        (r"^[\uD83D\uDE00-\uD83D\uDE02]$", ["😁"], ["😃"]),
        (r"^[\u0020-\uFFFF]$", ["北"], ["\n"]),
        (r"^\cJ[\b]\0\v$", ["\n\b\0\v"], ["cJb0v"]),
        (r"^\p{Lu}[^\p{L}\d]\P{Script=Han}$", ["É-a"], ["é-a", "É1a", "É-北"]),
        (r"^(?<year>\d{2}?)-(?P<rest>a+?)$", ["12-aa"], ["-a"]),
        (r"^{a}{,2}]$", ["{a}{,2}]"], ["{a}]"]),
        (r"^[[a&&b~~c]$", ["[", "&", "~", "b"], ["d"]),
        (r"^[\w-.]+$", ["a-b.c"], ["a,b"]),
        (r"b", ["abc", "\nb\n"], ["a"]),
        (r"^a|b$", ["ax", "xb"], ["xa", "bx"]),
        (r"^$|^a$", ["", "a"], ["aa", "a\n"]),
        (r"^$", [""], ["a"]),
        (r"\bcat\b", ["cat", "a cat.", "écat"], ["cats", "_cat"]),
        (r"(?i)\Aab[^c]\Z", ["ABd"], ["abC"]),
        (r"^(?!tmp_)[a-z_]+$", ["tmp", "a_tmp_"], ["tmp_", "tmp_a", "A"]),
        (r"^(?=.*\d)(?=.*[A-Z])(?!.*\s).{4,64}$", ["abC1"], ["abc1", "abCd", "aC1", "a C1"]),
        (r"^(?!-)[a-z-]{1,63}(?<!-)$", ["a-b"], ["-a", "a-"]),
        (r"^.*(?<!\.exe)$", ["a.exe.txt"], ["a.exe"]),
        (r"^((?!ab).)*$", ["ba", "aacb"], ["aab"]),
    ],
)
def test_a_pattern_is_read_as_javascript_reads_it(pattern, good, bad):
    assert allowed_both_ways({"pattern": pattern}, good + bad) == good


def test_lookaround_anywhere_agrees_with_a_backtracking_engine():
    chance = random.Random(0)
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("ab-", repeat=length)]

    def piece(depth):
        if depth and chance.random() < 0.5:
            opener, sign = chance.choice([("(?=", ""), ("(?!", ""), ("(", "*"), ("(", "{2}"), ("(a|", "")])
            return f"{opener}{piece(depth - 1)}{piece(depth - 1)}){sign}"
        return chance.choice(["a", "b?", ".", "[ab]+", ".*", "^", "$", r"\b", "(?<!a)", "(?<=[ab])"])

    for _ in range(100):
        pattern = "^" + piece(2) + piece(2) + chance.choice(["", "$"])
        if wanted := [text for text in texts if re.search(pattern, text)]:
            assert allowed_both_ways({"pattern": pattern}, texts) == wanted, pattern


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        (r"(a)\1", "backreference"),
        ("a(?<=ab)c", "behind"),
        ("^(?!.*a.{30}$)", "intricate"),
        ("(a", "unclosed"),
        ("[a", "ends inside"),
        ("a**", "nothing to repeat"),
        ("(" * 999, "nested"),
    ],
)
def test_a_pattern_that_cannot_be_enforced_says_why(pattern, words):
    with pytest.raises(ValueError, match=words):
        narrowed({"pattern": pattern})


def test_keys_and_referred_schemas_have_javascripts_patterns_too():
    keyed = {"type": "object", "patternProperties": {r"^(?!x)\w+$": {"type": "null"}}, "additionalProperties": True}
    assert allowed_values(keyed, [{"a": None}, {"a": 1}, {"x": 1}, {"é": 1}]) == [{"a": None}, {"x": 1}, {"é": 1}]
    far = {"$ref": "#/components/word", "components": {"word": {"type": "string", "pattern": r"^\w$"}}}
    assert allowed_values(far, ["a", "é"]) == ["a"]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, ["", 'a"\\\n</b>'], []),
        ({"enum": ["", 'a"/\\\n', "北", 1], "maxLength": 5}, ["", 'a"/\\\n', "北"], ["1", "a"]),
        ({"const": "ab"}, ["ab"], ['"ab"']),
        ({"minLength": 2, "maxLength": 3, "pattern": "a"}, ["😀a", "\n\na"], ["a", "bb", "aaaa"]),
        ({"anyOf": [{"const": "a"}, {"type": "null"}, {"minLength": 3}]}, ["a", "bbb"], ["b"]),
        ({"format": "date"}, ["2024-02-29"], ["2023-02-29", "2024-04-31", "0000-01-01"]),
        ({"format": "time"}, ["23:59:59.5+01:00"], ["24:00:00Z", "10:00:00"]),
        ({"format": "date-time"}, [datetime.datetime(2024, 1, 31, tzinfo=datetime.UTC).isoformat()], ["2024-01-31"]),
        ({"format": "duration"}, ["P1Y2M", "PT5S", "P2W", "P1DT2H"], ["P", "PT", "P1S"]),
        ({"format": "email"}, ["a.b+c@example.org"], ["a..b@example.org", "a@"]),
        ({"format": "hostname"}, ["a-b.example"], ["-a", "a..b"]),
        ({"format": "ipv4"}, ["192.0.2.255"], ["192.0.2.256", "01.0.0.0"]),
        ({"format": "uuid4"}, ["0" * 8 + "-0000-4000-8000-" + "0" * 12], ["0" * 8 + "-0000-1000-8000-" + "0" * 12]),
        ({"format": "uri"}, ["https://u@example.org:80/a%20b?c=/#d", "urn:a:b"], ["/a", "http://a b", "a:%zz"]),
    ],
)
def test_a_raw_string_obeys_the_same_schema_as_a_quoted_one(schema, good, bad):
    assert allowed_both_ways(schema, good + bad) == good


def test_raw_ipv6_addresses_are_those_that_python_parses():
    def parses(text):
        try:
            return bool(ipaddress.IPv6Address(text).version)
        except ValueError:
            return False

    groups = [":".join(["a1"] * count) for count in range(10)]
    texts = groups + [f"{before}::{after}" for before in groups for after in groups]
    assert allowed_raw({"format": "ipv6"}, texts) == list(filter(parses, texts))


@pytest.mark.parametrize("schema", [{"type": "integer"}, {"format": "isbn"}, {"not": {"const": "a"}}, {"enum": [1]}])
def test_a_raw_string_is_never_less_than_its_schema(schema):
    with pytest.raises(ValueError, match=r"no string|unknown|not supported"):
        raw_string_terminal(schema)
