"""Requests and errors."""

import threading

import openai
import pytest

from tests.support import miniatures, tokenizers
from tests.support.http import CHAT, COMPLETIONS, content, error_of, serving, user, validate
from tests.support.miniatures import CONTEXT
from tests.support.outside import shared
from tests.support.pictures import drawing, image_part
from tests.support.running import wait_until
from tests.support.scripting import last_prompt, say, turn

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


def test_replies_are_being_held_to_openais_schemas():
    shared("openai-schemas.json")
    with pytest.raises(Exception, match="required property"):
        validate({"id": "x"}, "CreateChatCompletionResponse")


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, "/tokenize", "/detokenize"])
@pytest.mark.parametrize("raw", [b"", b"{", b"[]", b"null", b"{}", b"\xff\xfe", b"[" * 9999])
def test_a_malformed_body_is_a_400_in_the_envelope(api, route, raw):
    error = error_of(api.http.post(route, content=raw))
    assert error["type"] == "invalid_request_error"
    assert "Traceback" not in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "NaN"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"n": 0}, "n"),
        ({"n": 10**9}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [1]}, "stop"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [turn("wizard", "hi")]}, "messages[0].role"),
        ({"messages": [turn("user", None)]}, "messages[0].content"),
        ({"messages": [turn("user", 5)]}, "messages[0].content"),
        ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0]"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"model": None}, "model"),
    ],
)
def test_failed_validation_names_the_field(api, fields, param):
    assert error_of(api.post(**fields))["param"] == param


def test_a_refusal_does_not_echo_base64(api):
    blob = "QUJD" * 2000
    for url in (f"data:image/png;base64,{blob}", f"data:image/png;base64,{blob}!", [blob], blob):
        response = api.post(model="vision", messages=[user([{"type": "image_url", "image_url": {"url": url}}])])
        assert error_of(response)["param"].startswith("messages[0].content[0]")
        assert "QUJDQUJD" not in response.text


def test_unknown_routes_and_methods_use_the_envelope(api):
    assert "/v1/nothing" in error_of(api.http.get("/v1/nothing"), 404)["message"]
    assert "GET" in error_of(api.http.get(CHAT), 405)["message"]


def test_the_sdk_does_not_repeat_a_fault_that_would_recur(scripted):
    say(scripted, RuntimeError("broken"))
    with pytest.raises(openai.InternalServerError, match="broken") as raised:
        scripted.sdk.chat.completions.create(model="scripted", messages=[user("Hi")])
    assert raised.value.response.headers["x-should-retry"] == "false"
    assert len(scripted.model.engine.jobs) == 1


def test_an_unknown_model_is_a_404(api):
    for response in (api.post(model="nope"), api.post(COMPLETIONS, model="nope"), api.http.get("/v1/models/nope")):
        error = error_of(response, 404)
        assert error["code"] == "model_not_found"
        assert "org/tiny" in error["message"]


def test_a_full_queue_is_a_429_until_a_place_is_free(scripted_model):
    with serving(scripted_model(), max_num_queued_reqs=2) as api:
        say(api, gate := threading.Event())
        with api.open_socket(), api.open_socket(stream=True):
            wait_until(lambda: api.in_flight == 2)
            response = api.post(stream=True)
            assert error_of(response, 429)["code"] == "queue_full"
            assert int(response.headers["retry-after"]) > 0
        wait_until(lambda: api.in_flight == 0)
        gate.set()
        assert api.post().status_code == 200


def test_nulls_empty_lists_and_unknown_keys_count_as_absent(api):
    nulls = "n top_p stop seed stream stream_options logprobs top_logprobs logit_bias tool_choice response_format"
    message = user([{"type": "text", "text": "Hello", "cache_control": {}}]) | {
        "name": None,
        "tool_calls": None,
        "x": 1,
    }
    extras = {"tools": [], "user": "u", "metadata": {"a": "b"}, "store": True, "novelty": {"deep": [1]}}
    plain = content(api.chat(temperature=0))
    assert content(api.chat(temperature=0, messages=[message], **dict.fromkeys(nulls.split()), **extras)) == plain
    assert (
        content(api.chat(temperature=0, stop=[], tools=None, response_format={"type": "text", "json_schema": None}))
        == plain
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"platform": "WIN"}, "platform"),
        ({"model": "vision", "messages": [user([image_part(drawing("red"), max_pixels=9999)])]}, "max_pixels"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"mirostat": 2}, "mirostat"),
        ({"best_of": 3}, "best_of"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"messages": [user(["Look", image_part(drawing("red"))])]}, "messages[0].content[1]"),
        ({"messages": [user([{"type": "input_audio", "input_audio": {"data": "AAAA"}}])]}, "messages[0].content[0]"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(api, fields, param):
    assert error_of(api.post(**fields))["param"] == param


def test_max_completion_tokens_is_honoured_and_wins(api):
    for send in (api.chat, api.complete):
        for max_tokens in (None, 2, 9):
            reply = send(max_completion_tokens=5, max_tokens=max_tokens, ignore_eos=True)
            assert reply["usage"]["completion_tokens"] == 5


def test_text_parts_make_the_same_prompt_as_the_joined_string(scripted):
    scripted.chat(messages=[user([{"type": "text", "text": text} for text in ("Hel", "lo wor", "ld")])])
    scripted.chat(messages=[user("Hello world")])
    parts, joined = scripted.model.engine.jobs
    assert parts.prompt.token_ids == joined.prompt.token_ids


@pytest.mark.parametrize("template", [tokenizers.CHATML, tokenizers.ALTERNATING, tokenizers.DROPS_LATER_SYSTEM])
def test_awkward_turns_are_rendered_in_place(scripted_model, tmp_path, template):
    roles = ["developer", "user", "user", "assistant", "system", "user", "developer"]
    messages = [turn(role, f"text{index}") for index, role in enumerate(roles)]
    with serving(scripted_model(miniatures.text_model(tmp_path, tokenizer=tokenizers.byte_level(template)))) as api:
        api.chat(messages=messages[:3])
        opening = last_prompt(api)
        api.chat(messages=messages)
        prompt = last_prompt(api)
        places = [prompt.index(message["content"]) for message in messages]
        assert places == sorted(places)
        assert prompt.startswith(opening)
        assert "developer" not in prompt
        api.chat(messages=[turn("assistant", "Welcome"), user("Hi")])
        assert "assistant\nWelcome" in last_prompt(api)


@pytest.mark.parametrize(
    ("in_message", "in_body"),
    [
        ({"prefix": True}, {}),
        ({}, {"continue_final_message": True}),
        ({}, {"continue_final_message": True, "add_generation_prompt": False}),
    ],
)
def test_a_final_assistant_message_is_continued(scripted, in_message, in_body):
    say(scripted, " a time")
    reply = scripted.chat(messages=[user("Go"), turn("assistant", "Once upon", **in_message)], **in_body)
    assert last_prompt(scripted).endswith("<|im_start|>assistant\nOnce upon")
    assert content(reply) == " a time"


def test_tool_history_reaches_the_template_whole(scripted):
    def call(arguments):
        return {"id": "1", "type": "function", "function": {"name": "look", "arguments": arguments}}

    calls = turn(
        "assistant", None, tool_calls=[call('{"city": "北京"}'), call('{"path": "a'), call('{"half": "\\ud83d"}')]
    )
    scripted.chat(messages=[user("Go"), calls, turn("tool", "sunny", tool_call_id="1")], tools=[TOOL])
    for expected in ('"arguments": {"city": "北京"}', "path", "sunny", '"parameters"'):
        assert expected in last_prompt(scripted)


def test_models_are_listed_and_found_by_ids_with_a_slash(api):
    listing = api.http.get("/v1/models").json()
    validate(listing, "ListModelsResponse")
    kinds = {card["id"]: card["input_modalities"] for card in listing["data"]}
    assert kinds == {"org/tiny": ["text"], "vision": ["text", "image"]}
    assert api.http.get("/v1/models/org/tiny").json() == listing["data"][0]
    assert api.sdk.models.retrieve("org/tiny").max_model_len == CONTEXT


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_refused_before_any_stream_opens(api, stream):
    pictures = [image_part(drawing("red"))] * 9
    for response in (
        api.post(messages=[user("word " * CONTEXT)], stream=stream),
        api.post(COMPLETIONS, prompt=[[9], [9] * (CONTEXT + 1)], stream=stream),
        api.post(model="vision", messages=[user(pictures)], stream=stream),
        api.post(model="vision", messages=[user(pictures * 7)], stream=stream),
    ):
        error = error_of(response)
        assert error["code"] == "context_length_exceeded"
        assert error["message"].startswith(f"This model's maximum context length is {CONTEXT} tokens")


def test_a_vast_prompt_is_refused_without_tokenizing_all_of_it(scripted, monkeypatch):
    tokenizer, sizes = scripted.model.family.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: sizes.append(len(text)) or encode(text, **options))
    assert error_of(scripted.post(messages=[user("word " * 2_000_000)]))["code"] == "context_length_exceeded"
    assert sum(sizes) <= 100_000


def test_a_huge_max_tokens_runs_to_the_end_of_the_context(api):
    reply = api.complete(prompt=[9] * (CONTEXT - 5), max_tokens=10**9, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (CONTEXT, "length")


def test_a_key_guards_every_route_but_health(scripted_model):
    with serving(scripted_model(), api_key="sesame") as api:
        assert api.http.get("/health").status_code == 200
        for response in (api.post(), api.http.get("/v1/models"), api.post("/tokenize")):
            assert error_of(response, 401)["code"] == "invalid_api_key"
        with pytest.raises(openai.AuthenticationError):
            api.sdk.models.list()
        assert api.sdk.with_options(api_key="sesame").models.list().data[0].id == "scripted"


def test_an_oversized_body_is_a_413(api, monkeypatch):
    monkeypatch.setattr("manymodal.core.limits.BODY_BYTES", 1000)
    assert error_of(api.post(messages=[user("a" * 2000)]), 413)["code"] == "request_too_large"


def test_the_openapi_document_describes_the_bodies(api):
    body = api.http.get("/openapi.json").json()["paths"][CHAT]["post"]["requestBody"]
    assert "role" in body["content"]["application/json"]["schema"]["properties"]["messages"]["items"]["properties"]
