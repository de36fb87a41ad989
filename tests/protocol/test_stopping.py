"""Text and stopping."""

import threading

import pytest

from tests.support import miniatures, tokenizers
from tests.support.http import content, deltas, serving, user
from tests.support.miniatures import END_IDS
from tests.support.running import wait_until
from tests.support.scripting import say


def answer(api, **fields):
    """The text and finish reason, which must be the same streamed and whole."""
    fields = {"max_tokens": 99, **fields}
    whole, chunks = api.chat(**fields), api.stream(**fields)
    reason = whole["choices"][0]["finish_reason"]
    assert ("".join(deltas(chunks)), chunks[-1]["choices"][0]["finish_reason"]) == (content(whole), reason)
    return content(whole), reason


def test_a_stop_string_over_several_tokens_is_never_sent(scripted):
    say(scripted, "Action", *"\nObservation:", " more")
    assert answer(scripted, stop="\nObservation:") == ("Action", "stop")


def test_generation_ends_at_a_stop_string(scripted):
    script = say(scripted, "one, two", gate := threading.Event())
    assert scripted.chat(stop="two")["usage"]["completion_tokens"] == len(script) - 1
    wait_until(lambda: scripted.model.engine.jobs[0].abandoned)
    gate.set()


def test_withheld_text_is_released(scripted):
    say(scripted, *"a\nObserved b")
    assert answer(scripted, stop="\nObservation:") == ("a\nObserved b", "stop")
    assert answer(scripted, stop="\nObservation:", max_tokens=5) == ("a\nObs", "length")
    say(scripted, *"a\nObs")
    assert answer(scripted, stop="\nObservation:") == ("a\nObs", "stop")


def test_the_earliest_of_many_stop_strings_wins_and_the_prompt_never_matches(scripted):
    say(scripted, "one, two, three")
    stops = ["three", *(f"unused{index}" for index in range(10)), "two", "Hello", "\none"]
    assert answer(scripted, stop=stops, messages=[user("Hello")]) == ("one, ", "stop")


@pytest.mark.parametrize("tokenizer", [tokenizers.byte_level, tokenizers.sentencepiece_like])
def test_characters_split_across_tokens_arrive_whole(scripted_model, tmp_path, tokenizer):
    text = "Hello 你好 👩‍👩‍👧 there ,  the  sea ."
    with serving(scripted_model(miniatures.text_model(tmp_path, tokenizer=tokenizer()))) as api:
        script = say(api, text)
        assert answer(api) == (text, "stop")
        for limit in range(1, len(script)):
            assert text.startswith(answer(api, max_tokens=limit)[0])


def test_an_added_run_of_space_marks_is_spaces(scripted_model, tmp_path):
    (tokenizer := tokenizers.sentencepiece_like()).add_tokens(["\u2581" * 4])
    with serving(scripted_model(miniatures.text_model(tmp_path, tokenizer=tokenizer))) as api:
        say(api, "Hello", tokenizer.convert_tokens_to_ids("\u2581" * 4), "there")
        assert answer(api) == ("Hello     there", "stop")


def test_a_sentencepiece_completion_keeps_its_leading_space(scripted_model, tmp_path):
    with serving(scripted_model(miniatures.text_model(tmp_path, tokenizer=tokenizers.sentencepiece_like()))) as api:
        say(api, "there")
        assert api.complete(prompt="Hello")["choices"][0]["text"] == " there"


@pytest.mark.parametrize("end", END_IDS)
def test_any_end_token_ends_the_turn_unseen(scripted, end):
    say(scripted, "Hello", end, " there")
    assert answer(scripted) == ("Hello", "stop")


def test_stop_token_ids_end_the_turn_unseen(scripted):
    _, comma, *_ = say(scripted, "Hello", ",", " there")
    assert answer(scripted, stop_token_ids=[comma], ignore_eos=True) == ("Hello", "stop")


def test_ignore_eos_gives_exactly_max_tokens(api):
    eager_to_end = {"logit_bias": {END_IDS[0]: 100}, "max_tokens": 64}
    assert api.chat(**eager_to_end)["usage"]["completion_tokens"] == 1
    reply = api.chat(**eager_to_end, ignore_eos=True)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (64, "length")
