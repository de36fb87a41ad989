import base64

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

from manymodal.core.request import RawPrompt
from manymodal.tokenizing.tiktoken_file import load_tiktoken, split_pattern
from tests.support.http import content, deltas, error_of, user
from tests.support.running import alone, greedy, load, together, tokens_and_scores
from tests.support.scripting import last_prompt, say, turn

FUNCTION = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}


@pytest.fixture
def api(scripted_family):
    return scripted_family("qwen")


@pytest.fixture(scope="module")
def ours_and_tiktokens(miniature):
    path, pattern = miniature("qwen") / "qwen.tiktoken", split_pattern(r"\p{N}")
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, path.read_bytes().splitlines())}
    theirs = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return load_tiktoken(path, pattern, lambda first: ["<|endoftext|>"], nfc=False), theirs


@given(text=st.text("the rivsnowHlT'12\n,é你"))
def test_the_vocabulary_is_read_as_tiktoken_reads_it(ours_and_tiktokens, text):
    ours, theirs = ours_and_tiktokens
    assert ours.encode(text) == theirs.encode(text)


@pytest.mark.parametrize("stream", [False, True])
def test_the_window_drops_old_turns_and_a_header_counts_them(api, stream):
    exchanges = [message for n in range(4) for message in (user(f"Note {n} " + "7" * 600), turn("assistant", "Read"))]
    response = api.post(messages=[turn("system", "Keep"), *exchanges, user("Now?")], stream=stream)
    assert response.headers["x-manymodal-dropped-turns"] == "4"
    assert [text in last_prompt(api) for text in ("Keep", "Note 1", "Note 2", "Now?")] == [True, False, True, True]
    assert "x-manymodal-dropped-turns" not in api.post(stream=stream).headers


def test_the_react_instruction_survives_the_window(api):
    api.chat(messages=[user("7" * 1500), turn("assistant", "Read"), user("Now?")], functions=[FUNCTION])
    assert "look: Call this tool to interact with the look API" in last_prompt(api)
    assert "Question: Now?<|im_end|>" in last_prompt(api)


def test_tools_give_the_same_prompt_as_functions_and_both_stop_at_an_observation(api):
    call = {"name": "look", "arguments": '{"at": 1}'}
    say(api, " Again\nObservation: made up")
    legacy = [user("Go"), turn("assistant", None, function_call=call), turn("function", "Seen", name="look")]
    assert content(api.chat(messages=legacy, functions=[FUNCTION], max_tokens=99)) == "Again"
    expected = last_prompt(api)
    assert expected.endswith('assistant\nThought: \nAction: look\nAction Input: {"at": 1}\nObservation: Seen\nThought:')
    modern = [user("Go"), turn("assistant", None, tool_calls=[{"id": "1", "function": call}]), turn("tool", "Seen")]
    api.chat(messages=modern, tools=[{"type": "function", "function": FUNCTION}])
    assert last_prompt(api) == expected
    assert error_of(api.post(messages=[user("Go"), turn("function", "Seen")]))["param"] == "messages[1]"


@pytest.mark.parametrize("end", ["<|im_start|>", "<|im_end|>", "<|endoftext|>"])
def test_a_reply_is_trimmed_and_ends_at_any_of_three_tokens(api, end):
    say(api, "\n", " Hello", " ", " there", "\n", end, "more")
    assert content(api.chat(max_tokens=99)) == "".join(deltas(api.stream(max_tokens=99))) == "Hello  there"


def test_prompts_with_different_ntk_share_a_batch_but_not_a_prefix(miniature):
    model = load(miniature("qwen"), dtype="float32")
    jobs = [greedy(model, RawPrompt(list(range(length)))) for length in (60, 100, 200)]
    assert [prompt.ntk_alpha for prompt, _ in jobs] == [1, 3, 7]
    lone = [alone(model, job) for job in jobs]
    assert [outputs[0].cached_tokens for outputs in lone] == [0, 0, 0]
    for crowded, expected in zip(together(load(miniature("qwen"), dtype="float32"), jobs), lone, strict=True):
        assert tokens_and_scores(crowded)[1] == pytest.approx(tokens_and_scores(expected)[1], abs=1e-5)
