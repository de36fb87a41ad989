import json

import pytest

from tests.support.http import error_of, serving, user
from tests.support.running import load
from tests.support.scripting import last_prompt, say, turn
from tests.support.tools import CITY, CLOCK, outcome, tagged, thinker, token_id


def reasoning_tokens(api, **fields):
    return api.chat(**{"max_tokens": 300, "seed": 1, **fields})["usage"]["completion_tokens_details"][
        "reasoning_tokens"
    ]


@pytest.fixture(scope="module", params=["batched", "reference"])
def eager(request, tiny_thinker):
    """A real engine, and the fields that make it start a thought which it never ends."""
    with serving(load(tiny_thinker, engine=request.param)) as api:
        bias = {token_id(api, "<think>"): 100, token_id(api, "</think>"): -100}
        yield api, {"logit_bias": bias, "max_tokens": 60}


def test_a_thought_goes_to_reasoning_content_and_is_counted(thinking):
    thought = "\nOne, two.\n"
    say(thinking, "<think>", thought, "</think>", "\n\nThree", tagged("clock"))
    assert outcome(thinking, tools=[CLOCK]) == ("Three", "One, two.", [("clock", "{}")], "tool_calls")
    assert reasoning_tokens(thinking) == len(thinking.model.family.tokenizer.encode(thought))
    assert outcome(thinking, max_tokens=5)[::3] == ("", "length")


def test_a_vast_replayed_thought_is_refused_without_tokenizing_it(thinking, monkeypatch):
    monkeypatch.setattr(thinking.model.family.controls, "encode", lambda text: pytest.fail("it was tokenized"))
    messages = [user("Hi"), turn("assistant", "So", reasoning_content="a " * 500_000)]
    assert error_of(thinking.post(messages=messages))["code"] == "context_length_exceeded"


def test_a_template_may_open_the_thought_itself(scripted_model, tmp_path):
    with serving(scripted_model(thinker(tmp_path, opens_thought=True))) as api:
        say(api, "Hm\n</think>\n\nYes")
        assert outcome(api) == ("Yes", "Hm", [], "stop")


def test_a_continued_message_is_a_thought_only_if_it_left_one_open(thinking):
    say(thinking, "m</think>Yes")
    assert outcome(thinking, messages=[user("Hi"), turn("assistant", "<think>H", prefix=True)])[:2] == ("Yes", "m")
    assert outcome(thinking, messages=[user("Hi"), turn("assistant", "H", prefix=True)])[:2] == ("m</think>Yes", "")


def test_other_models_and_raw_completions_keep_the_text(scripted, thinking):
    for api in (scripted, thinking):
        say(api, "<think>a</think>b")
    assert outcome(scripted, reasoning_effort="low")[0] == "<think>a</think>b"
    assert thinking.complete(max_tokens=30)["choices"][0]["text"] == "<think>a</think>b"


@pytest.mark.parametrize(
    "off",
    [
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"enable_thinking": False},
        {"thinking_token_budget": 0},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_reasoning_is_switched_off_by_the_template_or_else_by_force(thinking, tmp_path, off):
    thinking.chat(**off)
    assert last_prompt(thinking).endswith("<think>\n\n</think>\n\n")
    with serving(load(thinker(tmp_path, opens_thought=True))) as api:
        text, reasoning, _, _ = outcome(api, **off, max_tokens=12, ignore_eos=True)
        assert (bool(text), reasoning, reasoning_tokens(api, **off)) == (True, "", 0)


def test_a_budget_ends_the_thought_and_the_answer_follows(eager):
    api, fields = eager
    assert outcome(api, **fields)[0] == ""
    assert outcome(api, **fields, thinking_token_budget=5)[0] != ""
    assert reasoning_tokens(api, **fields, thinking_token_budget=5) == 5


def test_a_constraint_waits_for_the_thought(eager):
    api, fields = eager
    text, reasoning, _, reason = outcome(api, **fields | {"max_tokens": 200}, guided_json=CITY, thinking_token_budget=3)
    assert (json.loads(text).keys(), reasoning, reason) == ({"city"}, "<think>" * 3, "stop")
    _, reasoning, calls, _ = outcome(api, **fields, tools=[CLOCK], tool_choice="required", thinking_token_budget=1)
    assert (reasoning, calls[0][0]) == ("<think>", "clock")


def test_a_reply_cannot_end_inside_its_thought_when_a_format_is_owed(tmp_path):
    with serving(load(thinker(tmp_path, opens_thought=True))) as api:
        assert outcome(api, guided_choice=["a"], logit_bias={2: 100}, thinking_token_budget=4)[::3] == ("a", "stop")


def test_a_constraint_does_not_push_a_model_into_thinking(eager):
    api, _ = eager
    assert all(outcome(api, guided_choice=["a"], seed=seed)[:2] == ("a", "") for seed in range(8))
