"""A body costs memory in proportion to its length, and its first fault ends the reading of it."""

import json
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pydantic
import pytest

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest
from manymodal.dialects import body, json_reader
from manymodal.dialects.body import Body, Fields
from manymodal.dialects.chat_request import ChatBody
from manymodal.dialects.completions import CompletionBody
from manymodal.dialects.messages.request import MessagesBody
from manymodal.dialects.responses.request import ResponsesBody
from manymodal.dialects.tokenize import DetokenizeBody
from tests.support.http import CHAT, error_of, user
from tests.support.running import wait_until
from tests.support.scripting import last_prompt, say

MANY = 60_000
KEYS = dict.fromkeys(map("k{}".format, range(MANY)), 1)


def encoded(fields):
    valid = {"messages": [user("Hi")], "input": "Hi", "prompt": "Hi", "max_tokens": 1}
    return json.dumps(valid | fields, separators=(",", ":")).encode()


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        (ChatBody, {"stop": [1] * MANY}, "stop: .*limit is 256"),
        (CompletionBody, {"stop_token_ids": [""] * MANY}, "limit is 4096"),
        (ChatBody, {"logit_bias": KEYS}, "limit is 4096"),
        (ResponsesBody, {"metadata": KEYS}, "limit is 64"),
        (MessagesBody, {"stop_sequences": [1] * MANY}, "limit is 256"),
        (MessagesBody, {"system": [1] * 30_000}, r"system\[0\]"),
        (ResponsesBody, {"input": [{"output": [1] * 30_000}]}, r"output\[0\]"),
        (ChatBody, {"messages": [user([1] * 30_000)]}, r"content\[0\]: Input should be an object"),
        (ChatBody, {"messages": [user([{"type": "video", "video": [1] * MANY}])]}, "limit is 768"),
        (DetokenizeBody, {"tokens": [""] * MANY}, r"tokens\[0\]"),
        (ChatBody, {"structured_outputs": KEYS}, "keys"),
        (ChatBody, KEYS, "keys"),
        (ChatBody, {"ignored": [[[[]]]] * MANY}, "tiny objects"),
        (ChatBody, {"ignored": [{"": {"": {}}}] * MANY}, "tiny objects"),
        (ChatBody, {"guided_json": '{"enum":[' + "[[[]]]," * MANY + "1]}"}, "tiny objects"),
    ],
    ids=range(15),
)
def test_a_bad_body_takes_under_twenty_times_its_length(kind, fields, words, monkeypatch):
    errors, refusal = [], body.refusal
    monkeypatch.setattr(body, "refusal", lambda error: errors.append(error.error_count()) or refusal(error))
    raw = encoded(fields)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match=words):
            kind.parse(raw)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * len(raw)
    assert errors in ([], [1])  # pydantic's own are beyond tracemalloc's sight


class Inner(Fields):
    flags: dict[str, list[bool]] | None = None
    more: list["Inner"] | None = None


class Novel(Body):
    names: Annotated[list[str], pydantic.BeforeValidator(list)] | None = None
    inner: Inner | None = None


def test_any_new_field_fails_fast_and_is_bounded(monkeypatch):
    bad = {"flags": {"a": [7, 7], "b": [7]}}
    for fields in ({"names": [1, 2]}, {"inner": bad}, {"inner": {"more": [bad, bad]}}):
        with pytest.raises(pydantic.ValidationError, match="1 validation error"):
            Novel.model_validate(fields)
    monkeypatch.setattr(limits, "KNOWN_OBJECTS", 10)
    assert Novel.parse(encoded({"inner": {"more": [{}] * 8}}))
    with pytest.raises(InvalidRequest, match="more than 10"):
        Novel.parse(encoded({"inner": {"more": [{}] * 9}}))


def test_marks_inside_strings_are_only_text():
    text = '[{"\\":[' * limits.JSON_OBJECTS
    assert (
        ChatBody.parse(encoded({"messages": [user(text)], "prompt": None})).translate()[0].input.messages[0].text
        == text
    )


def test_strings_and_surrogates_are_found_wherever_a_piece_ends(monkeypatch):
    monkeypatch.setattr(json_reader, "_PIECE", 7)
    chance, bits = random.Random(0), ["\ud83c", "\udf89", "\\", '"', "ud83c", "[", "é"]
    for _ in range(300):
        raw = json.dumps([["".join(chance.choices(bits, k=9))] for _ in range(3)]).encode()
        assert b"".join(json_reader._outside_strings(raw)).replace(b'"', b"") == b"[[], [], []]"
        wanted = [[text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")] for (text,) in json.loads(raw)]
        assert json_reader.read_json(raw) == wanted


def test_half_an_emoji_is_a_replacement_character_anywhere(scripted):
    raw = json.dumps(scripted.body(CHAT, {"messages": [user("a\ud83c b\udf89 🎉")], "\ud83c": 1}))
    for spelling in (raw, raw.replace("ud83c", "uD83C")):
        assert scripted.http.post(CHAT, content=spelling).status_code == 200
        assert "a\ufffd b\ufffd 🎉" in last_prompt(scripted)
    assert "Invalid JSON" in error_of(scripted.http.post(CHAT, content=raw[:-1]))["message"]


def test_large_bodies_are_parsed_one_at_a_time_and_off_the_event_loop(scripted, monkeypatch):
    gate, parsing, read = threading.Event(), [], body.read_json

    def held(raw):
        if len(raw) > 100_000:
            parsing.append(threading.get_ident())
            assert gate.wait(20)
        return read(raw)

    monkeypatch.setattr(body, "read_json", held)
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(scripted.post, stop=[1] * MANY) for _ in range(3)]
        wait_until(lambda: parsing)
        assert scripted.http.get("/health").status_code == 200
        scripted.chat()
        gate.set()
        assert [error_of(reply.result())["param"] for reply in replies] == ["stop"] * 3
    assert len(set(parsing)) == 1


def test_a_body_in_flight_counts_at_its_parsed_size(scripted, monkeypatch):
    monkeypatch.setattr(limits, "ALL_BODIES_BYTES", 1_000_000)
    say(scripted, gate := threading.Event(), "Hello")
    with scripted.open_socket(ignored=[{"a": "some text"}] * 5000):  # 100 KB
        wait_until(lambda: scripted.in_flight)
        assert error_of(scripted.post(user="x" * 100_000), 429)["code"] == "queue_full"
    gate.set()
    wait_until(lambda: scripted.post(user="x" * 100_000).status_code == 200)
