"""What agents replay from other providers and earlier turns."""

import json

import anthropic
import pytest

from manymodal.dialects.history import whole_characters
from manymodal.dialects.responses.items import Item
from tests.agents.routes import (
    CHAT,
    MESSAGES,
    RESPONSES,
    ROUTES,
    UNSEEN,
    place,
    refusal,
    scripted_server,
    send,
    shown,
    tool_loop,
)
from tests.support.http import serving, user
from tests.support.pdfs import b64, pdf, words
from tests.support.pictures import data_url, drawing
from tests.support.scripting import last_job, last_prompt, turn
from tests.support.tools import past_call

PICTURE = data_url(drawing("red", size=(56, 56)))
PICTURES = {
    CHAT: {"type": "image_url", "image_url": {"url": PICTURE}},
    RESPONSES: {"type": "input_image", "image_url": PICTURE},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": PICTURE.partition(",")[2]}},
}
OPAQUE = "gAAAAopaque"
SCREENSHOT = [
    {"type": "computer_call", "call_id": "1", "action": {"type": "click", "x": 7}, "pending_safety_checks": []},
    {"type": "computer_call_output", "call_id": "1", "output": {"type": "computer_screenshot", "image_url": PICTURE}},
]


@pytest.fixture(scope="module")
def scripted(tiny_text):
    yield from scripted_server(tiny_text)


@pytest.fixture(scope="module")
def thinking(tiny_thinker):
    yield from scripted_server(tiny_thinker)


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("route", ROUTES)
def test_a_picture_on_a_text_model_is_a_note_unless_it_is_in_the_newest_user_turn(scripted, route):
    asked = user([PICTURES[route]])
    prompt, headers = shown(scripted, route, [asked, turn("assistant", "A dot."), user("Go")], stream=True)
    assert ("user\n[Not shown to you: an image]\n<|im_end|>" in prompt, headers[UNSEEN]) == (True, place(route, 0, 0))
    prompt, headers = shown(scripted, route, [user("Go"), *tool_loop(route, [PICTURES[route]])])
    assert "an image]" in prompt and headers[UNSEEN].startswith(("messages[2]", "input[2]"))
    for after in ([], [user("Well?")], [turn("system", "Be brief")], [turn("assistant", "It is")]):
        assert "takes only text" in refusal(scripted, route, [user("Hi"), turn("assistant", "Hi"), asked, *after])


@pytest.mark.parametrize("route", ROUTES)
def test_an_unknown_part_is_a_note_unless_it_is_in_the_newest_user_turn(scripted, route):
    asked = user([{"type": "hologram", "data": OPAQUE}])
    assert "hologram" in refusal(scripted, route, [asked])
    prompt, headers = shown(scripted, route, [asked, turn("assistant", "Hm"), user("Go")])
    assert ("hologram]" in prompt, OPAQUE in prompt, headers[UNSEEN]) == (True, False, place(route, 0, 0))


@pytest.mark.parametrize(
    ("item", "kept", "is_whole"),
    [
        ({"type": "web_search_call", "action": {"type": "search", "query": "tides"}}, "tides", False),
        ({"type": "file_search_call", "queries": ["tides"], "results": None}, "tides", False),
        ({"type": "file_search_call", "queries": [], "results": [{"text": "At noon"}]}, "At noon", True),
        ({"type": "code_interpreter_call", "code": "2*2", "outputs": [{"type": "logs", "logs": "4!"}]}, "4!", True),
        ({"type": "code_interpreter_call", "outputs": [{"type": "image", "url": OPAQUE}]}, "an image", False),
        ({"type": "image_generation_call", "result": OPAQUE, "revised_prompt": "A cat"}, "A cat", False),
        ({"type": "mcp_call", "name": "roll", "arguments": "{}", "output": "six", "error": None}, "six", True),
        ({"type": "mcp_list_tools", "tools": [{"name": "roll", "input_schema": {}}]}, "roll", True),
        ({"type": "mcp_approval_response", "approve": False, "reason": "Risky"}, "False\nreason: Risky", True),
        ({"type": "tool_search_call", "arguments": {"query": "dice"}}, "dice", True),
        ({"type": "program_output", "call_id": "1", "result": "Done!"}, "Done!", True),
        ({"type": "current_time_reminder", "current_time": "noon"}, "noon", True),
        ({"type": "agent_message", "author": "/root", "content": [{"type": "input_text", "text": "Dig"}]}, "Dig", True),
        ({"type": "compaction", "encrypted_content": OPAQUE}, "summary", False),
        ({"type": "reasoning", "summary": [], "encrypted_content": OPAQUE}, "encrypted reasoning", False),
        ({"type": "novelty", "content": 3, "data": OPAQUE}, "novelty", False),
    ],
)
def test_a_providers_item_gives_its_text_and_a_note_for_the_rest(thinking, item, kept, is_whole):
    item = {"id": OPAQUE, "status": "completed", **item}
    prompt, headers = shown(thinking, RESPONSES, [user("Go"), item, turn("assistant", "So."), user("And?")])
    assert (kept in prompt, OPAQUE in prompt, "[Not shown" not in prompt) == (True, False, is_whole)
    assert headers.get(UNSEEN) == (None if is_whole else "input[1]")
    stored = Item.model_validate(item)
    assert Item.model_validate_json(stored.model_dump_json(exclude_defaults=True)).model_dump() == stored.model_dump()


@pytest.mark.parametrize(
    ("tool", "call", "result", "kept"),
    [
        ("local_shell", {"action": {"command": ["ls"]}}, {"call_id": None, "id": "1", "output": "a.py"}, "a.py"),
        ("shell", {"action": {"commands": ["ls"]}}, {"output": [{"outcome": {"type": "timeout"}}]}, "timeout"),
        ("apply_patch", {"operation": {"type": "delete_file"}}, {"status": "failed"}, "failed"),
        ("apply_patch", {"operation": {"type": "delete_file"}}, {"status": "completed"}, "Done"),
    ],
)
def test_a_built_in_tool_that_the_client_ran_reads_as_a_function(scripted, tool, call, result, kept):
    items = [
        {"type": f"{tool}_call", "call_id": "1", **call},
        {"type": f"{tool}_call_output", "call_id": "1", **result},
    ]
    asked, _, answered = shown(scripted, RESPONSES, [user("Go"), *items])[0].partition(json.dumps(call))
    assert tool in asked and kept in answered


def test_a_screenshot_reaches_a_model_that_sees(scripted, scripted_model, miniature):
    assert shown(scripted, RESPONSES, [user("Go"), *SCREENSHOT])[1][UNSEEN] == "input[2]"
    with serving(scripted_model(miniature("qwen2_vl"))) as api:
        assert UNSEEN not in shown(api, RESPONSES, [user("Go"), *SCREENSHOT])[1]
        assert len(last_job(api).prompt.media) == 1


FOUND = {"type": "web_search_result", "title": "Tides", "url": "u", "encrypted_content": OPAQUE}
FETCHED = {"type": "base64", "media_type": "application/pdf", "data": b64(pdf(words("At noon")))}
VIEWED = {"type": "text_editor_code_execution_view_result", "file_type": "image", "content": OPAQUE}


@pytest.mark.parametrize(
    ("block", "kept", "is_whole"),
    [
        ({"type": "server_tool_use", "id": OPAQUE, "name": "web_search", "input": {"query": "tides"}}, "tides", True),
        ({"type": "web_search_tool_result", "tool_use_id": OPAQUE, "content": [FOUND]}, "Tides", False),
        ({"type": "web_search_tool_result", "content": {"error_code": "unavailable"}}, "unavailable", True),
        ({"type": "web_fetch_tool_result", "content": {"content": {"source": FETCHED}}}, "At noon", True),
        ({"type": "bash_code_execution_tool_result", "content": {"stdout": "a\nb", "content": []}}, "a\nb", True),
        ({"type": "text_editor_code_execution_tool_result", "content": VIEWED}, "a file", False),
        ({"type": "mcp_tool_result", "content": [text("six"), PICTURES[MESSAGES]]}, "six", False),
        ({"type": "redacted_thinking", "data": OPAQUE}, "encrypted reasoning", False),
        ({"type": "thinking", "thinking": "", "signature": OPAQUE}, "encrypted reasoning", False),
        ({"type": "fallback", "to": {"model": OPAQUE}}, "assistant\nSo.", True),
        ({"type": "compaction", "content": None}, "Go<|im_end|>\n<|im_start|>assistant\nSo.", True),
    ],
)
def test_a_providers_block_gives_its_text_and_a_note_for_the_rest(thinking, block, kept, is_whole):
    prompt, headers = shown(thinking, MESSAGES, [user("Go"), turn("assistant", [block, text("So.")]), user("And?")])
    assert (kept in prompt, OPAQUE in prompt, "[Not shown" not in prompt) == (True, False, is_whole)
    assert headers.get(UNSEEN) == (None if is_whole else "messages[1].content[0]")


def test_a_search_result_is_read_in_a_question_and_in_a_tools_result(scripted):
    found = {"type": "search_result", "source": "wiki", "title": "Tides", "content": [text("At noon")]}
    for turns in ([user([found, text("When?")])], [user("Go"), *tool_loop(MESSAGES, [found])]):
        prompt, headers = shown(scripted, MESSAGES, turns)
        assert all(word in prompt for word in ("wiki", "Tides", "At noon")) and UNSEEN not in headers


def test_a_summary_stands_for_what_came_before_it(scripted):
    summary = turn("assistant", [{"type": "compaction", "content": "We dug."}, text("So.")])
    prompt, headers = shown(scripted, MESSAGES, [user("7" * 600), summary, user("And?")], system="Rules")
    assert [word in prompt for word in ("Rules", "7", "We dug.", "So.")] == [True, False, True, True]
    assert headers["x-manymodal-truncated"] == "before messages[1].content[0]"


def test_a_system_turn_may_expire_or_only_set_the_effort(thinking):
    reminders = [turn("system", name, clear_at="next_user_message") for name in ("Old", "New")]
    turns = [user("Go"), reminders[0], turn("assistant", "So."), user("And?"), reminders[1]]
    prompt, _ = shown(thinking, MESSAGES, [*turns, {"role": "system", "output_config": {"effort": "none"}}])
    assert ("Old" in prompt, "New" in prompt, prompt.count("system")) == (False, True, 1)
    assert prompt.endswith("</think>\n\n")


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": "Hm"},
        {"type": "thinking", "thinking": [text("Hm")]},
        {"type": "reasoning", "text": "Hm"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
    ],
)
def test_a_thought_among_the_parts_counts_as_reasoning_content(thinking, thought):
    want, _ = shown(thinking, CHAT, [user("Go"), turn("assistant", "So.", reasoning_content="Hm"), user("And?")])
    for route in (CHAT, RESPONSES):
        assert shown(thinking, route, [user("Go"), turn("assistant", [thought, text("So.")]), user("And?")])[0] == want


@pytest.mark.parametrize("route", ROUTES)
def test_reasoning_sent_apart_joins_the_message_with_the_calls(thinking, route):
    call, result = tool_loop(CHAT, "ok")
    want, _ = shown(thinking, CHAT, [user("Go"), call | {"reasoning_content": "Hm"}, result])
    thought = turn("assistant", [{"type": "thinking", "thinking": "Hm"}])
    assert shown(thinking, route, [user("Go"), thought, *tool_loop(route, "ok")])[0] == want


def test_earlier_reasoning_is_left_out_when_the_client_asks(thinking):
    old, new = ({"type": "reasoning", "summary": [{"type": "summary_text", "text": word}]} for word in ("Old", "New"))
    items = [user("Go"), old, turn("assistant", "So."), user("And?"), new, *tool_loop(RESPONSES, "ok")]
    prompt, _ = shown(thinking, RESPONSES, items, reasoning={"context": "current_turn"})
    assert ("Old" in prompt, "New" in prompt) == (False, True)


def test_an_old_spoken_reply_is_its_transcript_or_a_note(scripted):
    prompt, headers = shown(scripted, CHAT, [user("Go"), turn("assistant", None, audio={"id": "a"}), user("And?")])
    assert ("a spoken reply" in prompt, headers[UNSEEN]) == (True, "messages[1].audio")
    spoken = turn("assistant", None, audio={"id": "a", "transcript": "So."})
    assert "assistant\nSo.<|im_end|>" in shown(scripted, CHAT, [user("Go"), spoken, user("And?")])[0]


def test_half_an_emoji_in_replayed_arguments_is_replaced(scripted):
    sent = r'["\ud83c", "\udf89", "\ud83c\uDF89", "\\ud83c", "\ud83c\ud83c\udf89"]'
    assert json.loads(whole_characters(sent)) == ["\ufffd", "\ufffd", "🎉", "\\ud83c", "\ufffd🎉"]
    turns = [
        [user("Go"), turn("assistant", None, tool_calls=[past_call("say", f'{{"a": "{mark}"}}')]), turn("tool", "ok")]
        for mark in (r"\ud83c", r"\ufffd")
    ]
    assert shown(scripted, CHAT, turns[0])[0] == shown(scripted, CHAT, turns[1])[0]


def test_anthropics_sdk_falls_back_from_a_thread_to_the_whole_conversation(scripted):
    continued = {"type": "continue", "previous_message_id": "msg_1"}
    assert "send the whole conversation" in refusal(scripted, MESSAGES, [user("Two")], thread=continued)
    http = anthropic.DefaultHttpxClient(verify=False)
    with anthropic.Anthropic(base_url=scripted.url, api_key="none", http_client=http) as client:
        thread = client.beta.messages.thread(model="scripted", max_tokens=9)
        for question in ("One", "Two", "Three"):
            thread.send(user(question))
    assert all(word in last_prompt(scripted) for word in ("One", "Two", "Three"))


@pytest.mark.parametrize(
    ("route", "last", "fields", "named"),
    [
        (MESSAGES, user("Go"), {"compaction": {"type": "summarize"}}, "compact"),
        (MESSAGES, user("Go"), {"resumption": {"type": "enabled", "token": "t"}}, "resumption"),
        (MESSAGES, user([PICTURES[MESSAGES] | {"transformations": {"oversized_image": "error"}}]), {}, "oversized"),
        (RESPONSES, {"type": "compaction_trigger"}, {}, "compact"),
        (RESPONSES, {"type": "novelty"}, {}, "novelty"),
        (RESPONSES, {"type": "configuration_update", "reasoning": {"effort": 3}}, {}, "input[1].reasoning.effort"),
    ],
)
def test_what_would_change_the_answer_is_refused(scripted, route, last, fields, named):
    assert named in refusal(scripted, route, [user("Hi"), last], **fields)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (RESPONSES, {"text": {"verbosity": "low"}, "reasoning": {"summary": "auto"}, "max_output_tokens": -1}),
        (RESPONSES, {"include": ["reasoning.encrypted_content"], "context_management": [{"type": "compaction"}]}),
        (MESSAGES, {"thinking": {"type": "between_tools"}, "thread": {"type": "create"}, "max_tokens": -1}),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}),
        (MESSAGES, {"output_config": {"task_budget": {"type": "tokens", "total": 9}}, "speed": "fast"}),
    ],
)
def test_a_hint_is_accepted_and_changes_nothing(scripted, route, fields):
    assert shown(scripted, route, [user("Go")], **fields)[0] == shown(scripted, route, [user("Go")])[0]
    if -1 in fields.values():
        assert scripted.model.engine.jobs[-2].sampling.max_tokens > 400


def test_warming_the_cache_gives_no_output(api):
    message = send(api, MESSAGES, [user("Go")], max_tokens=0).json()
    assert (message["content"], message["stop_reason"], message["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    response = send(api, RESPONSES, [user("Go")], prompt_cache_options={"prewarm": True}).json()
    assert (response["output"], response["status"], response["usage"]["output_tokens"]) == ([], "completed", 0)


@pytest.mark.parametrize("route", ROUTES)
def test_pictures_that_become_notes_do_not_count_as_media(scripted, monkeypatch, route):
    monkeypatch.setattr("manymodal.core.limits.MEDIA_PARTS", 2)
    prompt, _ = shown(scripted, route, [user("Look."), *tool_loop(route, [PICTURES[route]] * 3)])
    assert prompt.count("an image") == 3


def test_the_files_that_would_be_read_count_as_media(scripted, monkeypatch):
    monkeypatch.setattr("manymodal.core.limits.MEDIA_PARTS", 2)
    files = [{"type": "file", "file": {"file_data": b64(b"Note")}}] * 3
    assert "3 media parts" in refusal(scripted, CHAT, [user("Look."), *tool_loop(CHAT, files)])


def test_chat_reads_anthropics_blocks_as_messages_does(scripted):
    found = {"type": "search_result", "title": "Gates", "content": [{"type": "text", "text": "It is green."}]}
    note = {"type": "document", "source": {"type": "text", "data": "Memo"}}
    call, result = tool_loop(MESSAGES, [found, PICTURES[MESSAGES]])
    for last in (result, user([*result["content"], note, found])):
        (prompt, headers), (expected, _) = (shown(scripted, to, [user("Hi"), call, last]) for to in (CHAT, MESSAGES))
        assert prompt == expected and "It is green." in prompt
        assert headers[UNSEEN] == "messages[2].content[0].content[1]"
    own_call, own_result = tool_loop(CHAT, "Done")
    twice, once = (shown(scripted, CHAT, [user("Hi"), own_call | both, own_result])[0] for both in (call, {}))
    assert twice == once
    assert "only an assistant" in refusal(scripted, CHAT, [user(call["content"])])


@pytest.mark.parametrize("route", ROUTES)
def test_a_tool_that_returned_null_gave_an_empty_result(scripted, route):
    null, empty = (shown(scripted, route, [user("Hi"), *tool_loop(route, result)])[0] for result in (None, ""))
    assert null == empty


def test_a_pdf_may_come_as_a_pictures_url(scripted):
    part = {"type": "image_url", "image_url": "data:application/pdf;base64," + b64(pdf(words("Green gate")))}
    assert "Green gate" in shown(scripted, CHAT, [user([part])])[0]
