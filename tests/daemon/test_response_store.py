"""What stored responses cost, and how they outlive the server."""

import asyncio
import gc
import json
import signal
import sqlite3
import subprocess
import sys
import threading
import tracemalloc
import weakref
from contextlib import closing
from pathlib import Path

import pytest

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest, LoadError, NotFound, QueueFull
from manymodal.dialects.responses.items import Item
from manymodal.dialects.responses.store import ResponseStore
from manymodal.dialects.responses.store_tables import StoreTables
from tests.support.http import serving, user
from tests.support.pictures import data_url, drawing
from tests.support.running import wait_until
from tests.support.scripting import last_prompt, turn

ROUTE = "/v1/responses"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "responses.db"


def put(store, name, items=(), **fields):
    output = [{"id": f"msg_{name}_0", "role": "assistant", "content": f"Reply {name}"}]
    response = {"id": f"resp_{name}", "output": output, **fields}
    return asyncio.run(store.put(response, [Item.model_validate(item) for item in items]))


def conversation(store, name):
    return asyncio.run(store.conversation(f"resp_{name}"))


def has(store, name):
    try:
        return bool(asyncio.run(store.get(f"resp_{name}")))
    except NotFound:
        return False


def respond(api, **fields):
    return api.http.post(ROUTE, json=fields).raise_for_status().json()


def test_the_least_recently_used_go_first_and_none_for_what_cannot_fit(path):
    store = ResponseStore(100_000, path)
    assert put(store, "a", [user("a" * 40_000)]) and put(store, "b", [user("b" * 40_000)]) and has(store, "a")
    assert put(store, "c", [user("c" * 40_000)])
    assert not any(put(store, "huge", [user("h" * size)]) for size in (99_000, 999_000))
    assert [has(store, name) for name in ("a", "b", "c", "huge")] == [True, False, True, False]
    assert has(store, "a") and put(store, "d")
    assert [has(ResponseStore(60_000, path), name) for name in "acd"] == [True, False, True]
    assert path.stat().st_size <= 60_000


def test_it_holds_no_more_than_it_counts(path):
    store, capacity = ResponseStore(1 << 20, path), 1 << 20
    tracemalloc.start()
    for index in range(16):
        assert put(store, index, [user([f"{index} {part}" for part in range(400)] + ["x" * 100_000])])
    assert (has(store, 0), has(store, 15)) == (False, True)
    assert capacity / 2 < path.stat().st_size <= capacity
    # What goes with the store, since other tests' threads and the interpreter's own tables grow meanwhile too.
    gc.collect()
    (with_it, _), remains = tracemalloc.get_traced_memory(), weakref.ref(store)
    del store
    gc.collect()
    without_it, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert remains() is None and with_it - without_it < capacity / 4


@pytest.mark.parametrize("is_chained", [True, False])
def test_what_turns_share_is_counted_once(is_chained):
    store, items = ResponseStore(1 << 20), []
    tools = [{"type": "function", "name": "read", "description": "d" * 50_000}]
    for index in range(80):
        earlier = conversation(store, index - 1) if is_chained and index else items
        items = [*earlier, user(f"{index} " + "q" * 2000)]
        assert put(store, index, items, tools=tools, instructions="i" * 50_000)
    first = json.loads(asyncio.run(store.get("resp_0")))
    assert (first["tools"], first["instructions"]) == (tools, "i" * 50_000)
    assert len(conversation(store, 79)) == (160 if is_chained else 81)


def test_a_deleted_response_leaves_what_others_need_and_nothing_else(path):
    store = ResponseStore(1 << 20, path)
    put(store, "a", [user("shared secret")], instructions="own secret" * 99)
    put(store, "b", [*conversation(store, "a"), user("later secret")])
    asyncio.run(store.delete("resp_a"))
    assert [item.content[0].text for item in conversation(store, "b")][:2] == ["shared secret", "Reply a"]
    assert b"own secret" not in path.read_bytes()
    asyncio.run(store.delete("resp_b"))
    assert b"secret" not in path.read_bytes()


def test_a_small_request_cannot_recall_more_than_a_large_one_could_send(monkeypatch):
    store = ResponseStore(1 << 20)
    put(store, "a", [user(["x"] * 6)] * 3)
    assert conversation(store, "a")[0] is conversation(store, "a")[0]
    for name, limit in (("limits.MESSAGES", 3), ("limits.PARTS", 18), ("_BRACKETS", 20)):
        with monkeypatch.context() as patch, pytest.raises(InvalidRequest, match="Start a new one"):
            patch.setattr(f"{ResponseStore.__module__}.{name}", limit)
            conversation(store, "a")
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    with pytest.raises(InvalidRequest, match="referred to are over"):
        asyncio.run(store.resolved([Item(id="msg_a_0")] * 99))


def test_reads_do_not_queue_without_end(monkeypatch):
    monkeypatch.setattr(f"{ResponseStore.__module__}._WAITING_CALLS", 2)
    put(store := ResponseStore(1 << 20), "a")

    async def crowd():
        return await asyncio.gather(*(store.get("resp_a") for _ in range(3)), return_exceptions=True)

    assert list(map(type, asyncio.run(crowd()))) == [bytes, bytes, QueueFull] and has(store, "a")


def test_a_conversation_goes_on_after_a_restart(scripted_model, tiny_vision, path):
    items = [
        user([{"type": "input_image", "image_url": data_url(drawing("red"))}, {"type": "input_text", "text": "北京?"}]),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "content": None},
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "red"}},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": {"far": True}},
        {"type": "function_call_output", "call_id": "1", "output": "Red."},
    ]
    with serving(scripted_model(tiny_vision), response_store_file=path) as api:
        first = respond(api, input=items, instructions="Be brief. " * 30, max_output_tokens=9)
        gone = respond(api, input="Forget this.")["id"]
        api.sdk.responses.delete(gone)
        respond(api, input=[*items, *first["output"], user("And?")])
        whole = last_prompt(api)
    assert path.stat().st_mode & 0o777 == 0o600 and b"as_sent" not in path.read_bytes()
    with serving(scripted_model(tiny_vision), response_store_file=path) as api:
        assert api.http.get(f"{ROUTE}/{first['id']}").json() == first
        assert api.http.get(f"{ROUTE}/{gone}").status_code == 404
        api.sdk.responses.create(model="scripted", input="And?", previous_response_id=first["id"])
        assert last_prompt(api) == whole


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_ends_only_once_it_is_written_and_the_loop_does_not_wait(scripted, monkeypatch, stream):
    writing, gate, add = threading.Event(), threading.Event(), StoreTables.add
    monkeypatch.setattr(StoreTables, "add", lambda *given: writing.set() or (gate.wait(20) and add(*given)))
    received = bytearray()

    def read():
        with scripted.http.stream("POST", ROUTE, json={"input": "Hi", "stream": stream}) as response:
            for piece in response.iter_bytes():
                received.extend(piece)

    (reader := threading.Thread(target=read)).start()
    assert writing.wait(20) and scripted.http.get("/health").status_code == 200
    wait_until(lambda: not stream or b"output_item.done" in received)
    assert reader.is_alive() and b"total_tokens" not in received
    gate.set()
    reader.join()
    assert b"total_tokens" in received


def test_a_full_disk_costs_the_storing_but_not_the_answer(scripted, monkeypatch, caplog):
    def fail(*given):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(StoreTables, "add", fail)
    response = respond(scripted, input="Hi")
    assert (response["status"], response["store"], "disk is full" in caplog.text) == ("completed", False, True)


KILLED_IN_MID_WRITE = """
import os, pathlib, sys
from manymodal.dialects.responses.store_tables import StoreTables
tables = StoreTables(1 << 26, pathlib.Path(sys.argv[1]))
tables.add("resp_a", b'{"id":"resp_a"}', {}, [])
tables._make_room = lambda: os.kill(os.getpid(), 9)
tables.add("resp_b", b'{"id":"resp_b"}', {}, [bytes(1 << 23)])
"""


def test_a_kill_in_mid_write_loses_only_that_write(path):
    assert subprocess.run([sys.executable, "-c", KILLED_IN_MID_WRITE, path]).returncode == -signal.SIGKILL
    assert path.stat().st_size > 1 << 20  # part of it has reached the file
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}
    assert [has(ResponseStore(1 << 26, path), name) for name in "ab"] == [True, False]


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def test_a_file_of_version_1_is_read(scripted_model, path):
    run_sql(path, Path(__file__).with_name("response_store_v1.sql").read_text())
    with serving(scripted_model(), response_store_file=path) as api:
        stored = api.sdk.responses.retrieve("resp_b")
        assert (stored.output_text, stored.instructions) == ("It is sunny.", "Be brief.")
        respond(api, previous_response_id="resp_b", input=[user("Say it again."), {"id": "msg_b_0"}, user("Thanks.")])
        continued = last_prompt(api)
        call = {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "call_1", "output": "sunny"}
        reply = turn("assistant", "It is sunny.")
        respond(
            api, input=[user("Weather in Tromsø?"), call, result, reply, user("Say it again."), reply, user("Thanks.")]
        )
        assert continued == last_prompt(api)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: run_sql(path, "PRAGMA user_version = 2"), "format version 2, and this release reads version 1"),
        (lambda path: run_sql(path, "PRAGMA application_id = 0; PRAGMA journal_mode = WAL"), "not a file that many"),
        (lambda path: path.write_text("Dear diary"), "not a file that manymodal wrote"),
        (lambda path: path.write_bytes(path.read_bytes()[:-5000]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"Monday", b"Friday")), "is damaged"),
        (lambda path: run_sql(path, "DELETE FROM links WHERE earlier = x''"), "is damaged"),
        (lambda path: run_sql(path, "DROP TABLE settings"), "is damaged"),
    ],
)
def test_a_file_that_is_not_sound_is_explained_and_left_alone(path, spoil, cause):
    put(store := ResponseStore(1 << 20, path), "a", [user("Come on Monday.")])
    asyncio.run(store.close())
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(LoadError, match=cause):
        ResponseStore(1024, path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_a_place_that_cannot_hold_a_file_is_explained(tmp_path):
    for path, cause in [(tmp_path, "is not a file"), (tmp_path / "absent" / "x.db", "No such file or directory")]:
        with pytest.raises(LoadError, match=cause):
            ResponseStore(1 << 20, path)
