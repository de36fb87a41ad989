"""The parsers of thoughts and calls, on whole replies and on replies cut anywhere."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manymodal.core.call_syntax import NAME, CallSyntax
from manymodal.core.events import CallArguments, CallStart, Reasoning, Text, Usage
from manymodal.core.reply_structure import ReplyStructure
from manymodal.core.request import ToolCall
from manymodal.families.deepseek_v2.tool_template import marker
from manymodal.parsing.calls.known import FALLBACK, REACT, RESUMED_REACT
from manymodal.parsing.calls.reader import ReplyReader
from manymodal.parsing.calls.writer import write_calls

_EACH = marker("tool call begin") + "function" + marker("tool sep")
DEEPSEEK = CallSyntax(
    opener=marker("tool calls begin") + _EACH,
    head=f"{NAME}\n```json\n",
    tail="\n```" + marker("tool call end"),
    separator="\n" + _EACH,
    closer=marker("tool calls end"),
    trigger=marker("tool calls begin"),
)
SYNTAXES = {"tagged": FALLBACK, "deepseek": DEEPSEEK, "react": REACT, "react, resumed": RESUMED_REACT}
TOOLS = dict.fromkeys(["look", "look up"])
LOOK = ToolCall("", "look", '{"at": "a } \\" </tool_call> é"}')
BARE = ToolCall("", "look up", "{}")
KINDS = {Text: "text", Reasoning: "reasoning", CallArguments: "arguments"}


def read(pieces, syntax, cut_short=False, **rules):
    reader = ReplyReader(ReplyStructure(call_syntax=SYNTAXES.get(syntax, syntax), tools=TOOLS, **rules))
    events = [event for piece in pieces if not reader.done for event in reader.feed(piece, Usage())]
    events += reader.feed("", Usage(), final=True, cut_short=cut_short)
    merged = []
    for kind, run in itertools.groupby(events, type):
        if kind is CallStart:
            merged += [("call", event.name) for event in run]
        else:
            merged.append((KINDS[kind], "".join(event.text for event in run)))
    return merged


def calls(*made):
    return [event for call in made for event in (("call", call.name), ("arguments", call.arguments))]


@pytest.mark.parametrize("enforced", [False, True])
@pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=list(SYNTAXES))
def test_each_syntax_reads_what_it_writes(syntax, enforced):
    text = syntax.lead_in + "Let me see.\n" + write_calls(syntax, [LOOK, BARE])
    assert read(text, syntax, calls_enforced=enforced) == [("text", "Let me see."), *calls(LOOK, BARE)]
    assert read(text, syntax, calls_enforced=enforced, one_call=True) == [("text", "Let me see."), *calls(LOOK)]


@pytest.mark.parametrize(
    "body",
    [
        '{"arguments": {"n": 1}, "name": "look"}</tool_call>',
        '{"name": "look", "parameters": {"n": 1}}\n</tool_call>\n',
        '{"name": "look", "arguments": "{\\"n\\": 1}"} </tool_call>',
        '\n{"name": "look", "arguments": {"n":1}}\n',
    ],
)
def test_the_usual_liberties_with_a_tagged_call_are_understood(body):
    assert read("<tool_call>" + body, "tagged") == [("call", "look"), ("arguments", '{"n": 1}')]


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("tagged", "Write <tool_call> and then JSON. \n"),
        ("tagged", "<tool_call>__import__('os').getcwd()</tool_call>"),
        ("tagged", "<tool_call>{'name': 'look', 'arguments': {}}</tool_call>"),
        ("tagged", '<tool_call>{"name": "undeclared", "arguments": {}}</tool_call>'),
        ("tagged", '<tool_call>{"name": "look", "arguments": [1]}</tool_call>'),
        ("tagged", '<tool_call>{"name": "look", "arguments": {"n": 1e999}}</tool_call>'),
        ("tagged", '<tool_call>{"name": "look", "at": "misplaced"}</tool_call>'),
        ("tagged", '<tool_call>{"name": ["look"]}</tool_call> <tool_c'),
        ("tagged", "<tool_call>" + '{"":' * 5000 + "1" + "}" * 5000),
        ("deepseek", write_calls(DEEPSEEK, [ToolCall("", "undeclared", "{}")])),
        ("deepseek", write_calls(DEEPSEEK, [ToolCall("", "look", "{oops}")])),
        ("react", "Thought: hm\nAction: None\nAction Input: {}"),
        ("react", "Plain words.\nAction: none is needed"),
    ],
    ids=lambda value: value[:40],
)
def test_what_only_resembles_a_call_is_text(syntax, text):
    assert read(text, syntax) == [("text", text)]


def test_a_good_call_after_a_bad_one_is_still_found():
    bad = '<tool_call>{"name": "look", "arguments": {</tool_call>'
    assert read(bad + write_calls(FALLBACK, [BARE]) + "\nDone", "tagged") == [
        ("text", bad),
        *calls(BARE),
        ("text", "\nDone"),
    ]


@pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=list(SYNTAXES))
def test_a_call_that_is_cut_off_comes_back_as_text(syntax):
    text = syntax.lead_in.strip() + "So." + write_calls(syntax, [LOOK]).partition(" é")[0]
    assert read(text, syntax, cut_short=True) == [("text", text)]


@pytest.mark.parametrize(
    ("syntax", "text", "expected"),
    [
        ("react", "Thought: I now know the final answer\nFinal Answer: Rain", [("text", "Rain")]),
        ("react, resumed", " I know.\nFinal Answer: Rain\nObservation: x", [("text", "Rain")]),
        ("react", "Key Observation: rain", [("text", "Key Observation: rain")]),
        (
            "react",
            'Action: look\nAction Input: {"a": "Observation: b"}',
            [("call", "look"), ("arguments", '{"a": "Observation: b"}')],
        ),
        (
            "react",
            "Action: look\nAction Input: the sky \nObservation: blue",
            [("call", "look"), ("arguments", "the sky")],
        ),
        ("react", "Thought: \nAction: look up\nAction Input:\nThought: so\nFinal Answer: guessed", calls(BARE)),
    ],
)
def test_react_replies(syntax, text, expected):
    assert read(text, syntax) == expected


@pytest.mark.parametrize("syntax", [FALLBACK, DEEPSEEK], ids=["tagged", "deepseek"])
def test_an_enforced_call_that_is_cut_off_before_its_name_leaves_no_markup(syntax):
    text = write_calls(syntax, [BARE, LOOK]).rpartition("look")[0]
    assert read(text, syntax, cut_short=True, calls_enforced=True) == calls(BARE)


def test_a_formatted_answer_may_mention_the_markers():
    text = '{"how": "<tool_call>{}</tool_call>\\nAction: Observation:"}'
    for syntax in SYNTAXES.values():
        assert read(syntax.answer_lead_in + text, syntax, formatted=True) == [("text", text)]


def test_a_call_inside_a_thought_is_only_a_thought():
    call = write_calls(FALLBACK, [BARE])
    events = read(f"\n<think>\n{call}\n</think>\n\n{call}<think>", "tagged", reasoning="may_open")
    assert events == [("reasoning", call), *calls(BARE), ("text", "<think>")]


FRAGMENTS = [
    *["<think>", "</think>", "</thi", "<", "\n", " ", "\n\n", "word", "é", "{", "}", "[", '"', "\\", "{}", ":", "```"],
    *["<tool_call>", "</tool_call>", "<tool_", '{"name": "look"', ', "arguments": ', "Thought:", "\nAction:", " look"],
    *["\nAction Input: ", "\nObservation:", "\nFinal Answer: ", marker("tool calls begin"), marker("tool call end")],
    *[
        part
        for s in SYNTAXES.values()
        for part in (write_calls(s, [LOOK]), s.head_of("look"), s.tail, s.answer_lead_in)
        if part
    ],
]


@settings(max_examples=1500)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=14).map("".join),
    cuts=st.sets(st.integers(0, 400)),
    syntax=st.sampled_from([None, *SYNTAXES]),
    rules=st.fixed_dictionaries(
        {"reasoning": st.sampled_from(["none", "may_open", "open"])}
        | {flag: st.booleans() for flag in ("one_call", "calls_enforced", "formatted", "cut_short")}
    ),
)
def test_where_the_output_is_cut_makes_no_difference(text, cuts, syntax, rules):
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    assert read(pieces, syntax, **rules) == read(text, syntax, **rules) == read([text], syntax, **rules)
