import pytest

from tests.support.http import error_of, user
from tests.support.scripting import last_job, last_prompt, turn
from tests.support.tools import past_call

HEADER = "x-manymodal-dropped-turns"


def conversation(turns):
    messages = [turn("system", "Rules")]
    for index in range(turns):
        call = turn("assistant", None, tool_calls=[past_call("look", "{}")])
        messages += [user(f"Q{index}."), call, turn("tool", f"R{index}."), turn("assistant", f"A{index}.")]
    return [*messages, user("Last")]


@pytest.mark.parametrize("stream", [False, True])
def test_the_fewest_old_turns_go_whole_and_the_header_counts_their_messages(scripted, stream):
    messages = conversation(20)
    assert error_of(scripted.post(messages=messages))["code"] == "context_length_exceeded"
    dropped = int(scripted.post(messages=messages, truncation="auto", stream=stream).headers[HEADER])
    first_kept, prompt = dropped // 4, last_prompt(scripted)
    assert dropped % 4 == 0
    assert all(text in prompt for text in ("Rules", f"Q{first_kept}.", "Last"))
    assert not any(f"{part}{first_kept - 1}." in prompt for part in "QRA")
    assert last_job(scripted).sampling.max_tokens == 8
    one_more = [messages[0], *messages[dropped - 3 :]]
    assert scripted.post(messages=one_more, truncation="auto").headers[HEADER] == "4"


def test_nothing_is_dropped_from_what_fits_and_the_last_turn_never_is(scripted):
    assert HEADER not in scripted.post(messages=conversation(1), truncation="auto", max_tokens=10**6).headers
    too_long = [*conversation(1)[:-1], user("7" * 600)]
    assert error_of(scripted.post(messages=too_long, truncation="auto"))["code"] == "context_length_exceeded"


def test_responses_and_messages_truncate_too(scripted):
    turns = [turn(("user", "assistant")[index % 2], "7" * 50) for index in range(21)]
    for route, fields in (("responses", {"input": turns}), ("messages", {"messages": turns, "max_tokens": 8})):
        assert int(scripted.http.post(f"/v1/{route}", json=fields | {"truncation": "auto"}).headers[HEADER]) >= 12
