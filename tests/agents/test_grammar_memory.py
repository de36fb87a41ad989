"""No grammar takes unbounded memory or work: not to write, to compile, to keep, or to decode with."""

import itertools
import json
import random
import string

import pytest
from llguidance import LLTokenizer, TokenizerWrapper, grammar_from

from manymodal.constraints import cache, effort, matcher, trial
from manymodal.constraints.cache import GrammarCache
from manymodal.constraints.lenient import enforceable_part
from manymodal.core.errors import InvalidRequest, QueueFull
from manymodal.dialects.chat_request import ChatBody
from tests.support.grammars import allowed_values, narrowed, record

# Each of its tokens leads to states that the lexer has not built yet.
GROWING = "[a-z]*[a-m][a-z]{30}!"


class Words:
    """A vocabulary of single bytes, and of all the words of up to six letters a and z."""

    bos_token_id = None

    def __init__(self):
        words = [bytes(word) for size in range(2, 7) for word in itertools.product(b"az", repeat=size)]
        self.tokens = [*(bytes([code]) for code in range(256)), *words, b"<end>"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [self.eos_token_id]
        self.compiled = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text):
        return list(text)


@pytest.fixture
def grammars(monkeypatch):
    monkeypatch.setattr(cache, "Vocabulary", lambda *_: Words())
    yield (grammars := GrammarCache(None, 0, frozenset()))
    grammars.clear()


@pytest.fixture
def compiled(monkeypatch):
    """The sources that have been compiled for the model."""
    sources, real = [], matcher.LLMatcher
    monkeypatch.setattr(matcher, "LLMatcher", lambda *given, **more: sources.append(given[1]) or real(*given, **more))
    return sources


def regex(grammars, pattern):
    return grammars.checked(lambda: grammar_from("regex", pattern), "The pattern", "guided_regex")


def masks(own, steps):
    chance = random.Random(0)
    for _ in range(steps):
        yield own.compute_bitmask()
        own.consume_tokens(chance.choices(b"az", k=8))
    assert not own.is_error(), own.get_error()


def test_a_short_but_dear_grammar_is_refused_without_being_compiled_here(grammars, compiled):
    with pytest.raises(InvalidRequest, match="cannot be enforced"):
        regex(grammars, "(a{1000}){1001}")
    assert compiled == []


def test_ordinary_grammars_and_ordinary_mistakes_need_no_process(grammars, monkeypatch):
    monkeypatch.setattr(trial.subprocess, "run", lambda *_, **__: pytest.fail("a process was started"))
    schema = record(to={"type": "string", "format": "email", "maxLength": 254}, count={"type": "integer", "minimum": 1})
    grammars.checked(lambda: json.dumps({"grammars": [{"json_schema": narrowed(schema)}]}), "", "")
    grammars.checked(lambda: "start: <[300]>", "", "")  # an id that only the model's vocabulary has
    with pytest.raises(InvalidRequest, match="unclosed"):
        regex(grammars, "(a")


def test_the_cache_is_bounded_in_bytes_and_keeps_the_latest(grammars, compiled, monkeypatch):
    monkeypatch.setattr(matcher, "_meter", itertools.count(step=20 << 20).__next__)
    for pattern in "abcadab":  # there is room for three
        regex(grammars, pattern)
    assert compiled == [grammar_from("regex", pattern) for pattern in "abcdb"]


def test_large_grammars_in_use_share_one_allowance(grammars, monkeypatch):
    monkeypatch.setattr(matcher, "_meter", itertools.count(step=200 << 20).__next__)
    in_use = [regex(grammars, pattern) for pattern in "ab"]
    with pytest.raises(QueueFull):
        regex(grammars, "c")
    in_use.pop()
    regex(grammars, "c")
    in_use.clear()


@pytest.mark.parametrize("bound", ["bytes", "states"])
def test_a_grammar_that_grows_is_compiled_afresh_and_its_masks_stay_the_same(grammars, compiled, monkeypatch, bound):
    wanted = list(masks(regex(grammars, GROWING).matcher.deep_copy(), 300))
    grammars.clear()
    if bound == "bytes":
        monkeypatch.setattr(matcher, "_GROWTH_BYTES", 1)
        monkeypatch.setattr(matcher, "_WEIGHED_EVERY_BYTES", 1)
    else:
        monkeypatch.setattr(matcher, "LIMITS", trial.LLParserLimits(max_lexer_states=10_000))
    grammar = regex(grammars, GROWING)
    beside = grammar.start()
    assert list(masks(grammar.start(), 300)) == wanted
    assert len(compiled) > 2
    assert list(masks(beside, 3)) == wanted[:3]


def test_one_dear_mask_does_not_have_its_grammar_compiled_at_every_token(grammars, compiled, monkeypatch):
    monkeypatch.setattr(matcher, "_GROWTH_BYTES", 1)
    monkeypatch.setattr(matcher, "_WEIGHED_EVERY_BYTES", 1)
    own = regex(grammars, "[xy](a{300}){100}").start()
    for token_id in b"x" + b"a" * 20:
        assert own.consume_token(token_id)
        own.compute_bitmask()
    assert len(compiled) < 5


@pytest.mark.parametrize("limit", ["step_lexer_fuel", "max_lexer_states"])
def test_a_grammar_that_fails_in_one_reply_still_serves_the_others(grammars, monkeypatch, limit):
    monkeypatch.setattr(matcher, "LIMITS", trial.LLParserLimits(**{limit: 5000}))
    pattern = "x(a{1000}){1001}|y[0-9]"
    failing, beside = (regex(grammars, pattern).start() for _ in range(2))
    for token_id in b"xaa":
        failing.consume_token(token_id)
        failing.compute_bitmask()
    assert failing.get_error().startswith("lexer error")
    for own in (beside, regex(grammars, pattern).start()):
        assert own.consume_tokens(list(b"y1"))
        assert own.is_accepting()


def test_a_token_that_a_grammar_refuses_does_not_cost_its_place(grammars, compiled):
    assert not regex(grammars, "[ab]").start().consume_token(ord("c"))
    regex(grammars, "[ab]")
    assert len(compiled) == 1


def test_rewriting_a_schema_has_one_allowance_of_work(grammars, monkeypatch):
    monkeypatch.setattr(effort, "_STEPS", 20_000)
    schema = record(**{name: {"type": "string", "pattern": f"^(?!.*{name}xyz)"} for name in string.ascii_letters})
    with pytest.raises(ValueError, match="too much"):
        narrowed(schema)
    part, left_out = enforceable_part(schema, grammars)
    assert part["required"] == schema["required"]
    assert left_out
    assert all(name.endswith(".pattern") for name in left_out)


def test_nested_lists_of_keys_do_not_multiply():
    schema = {"type": "null"}
    for _ in range(4):
        schema = {"type": "object", "propertyNames": {"enum": list("abcdefghij")}, "additionalProperties": schema}
    assert len(json.dumps(narrowed(schema))) < 4000
    good = {"a": {"b": {"c": {"d": None}}}}
    assert allowed_values(schema, [good, {"a": {"z": {}}}]) == [good]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ('start: /[xy]/ p::0\np::_ : p::incr([0:60]) "b" | "c"', "parameter"),
        ("\n" * 100_000 + 'root ::= "a"', "whitespace"),
        ("".join(f"r{index} ::= r{index + 1}\n" for index in range(9000)), "too many rules"),
    ],
    ids=range(3),
)
def test_grammars_that_llguidance_would_never_finish_are_refused(source, words):
    for fields in ({"guided_grammar": source}, {"structured_outputs": {"grammar": source}}):
        with pytest.raises(InvalidRequest, match=words):
            ChatBody.parse(json.dumps({"messages": [{"role": "user", "content": ""}], **fields}).encode())
