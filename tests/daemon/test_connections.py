"""Clients that connect and then say nothing, too little or too much."""

import contextlib
import json
import socket
import threading
from http.client import HTTPResponse

import pytest

from manymodal.config.settings import ModelEntry, Settings
from manymodal.server import connections
from tests.support.http import serving
from tests.support.running import wait_until
from tests.support.scripting import last_job, say

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
HALF_A_BODY = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"


@pytest.fixture
def connect():
    def opened(api, sent=b""):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", api.port), timeout=20))
        connection.sendall(sent)
        return connection

    with contextlib.ExitStack() as stack:
        yield opened


def reply_on(connection):
    (response := HTTPResponse(connection)).begin()
    return response.status, json.loads(response.read())


def rest_of(connection):
    """All that comes before the server closes it."""
    received = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(1 << 20):
            received += piece
    return received


def test_a_head_has_a_deadline_and_a_reply_does_not(scripted_model, monkeypatch, connect):
    assert connections.HEAD_SECONDS <= 30
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.5)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.5)
    with serving(scripted_model()) as api, contextlib.ExitStack() as stack:
        say(api, gate := threading.Event(), "Hello")
        slow = stack.enter_context(api.open_socket())
        silent, begun = connect(api), connect(api, HEALTH[:-2])
        kept, kept_and_begun = connect(api, HEALTH), connect(api, HEALTH)
        assert reply_on(kept)[0] == reply_on(kept_and_begun)[0] == 200
        kept_and_begun.sendall(b"GET")
        assert reply_on(begun)[1]["error"]["code"] == "client_too_slow"
        assert reply_on(kept_and_begun)[0] == 408
        assert rest_of(silent) == rest_of(kept) == b""
        gate.set()
        assert reply_on(slow)[0] == 200


def test_a_served_connection_may_idle_for_longer_than_a_head_may_take(scripted_model, monkeypatch, connect):
    assert connections.IDLE_SECONDS > 60
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.3)
    with serving(scripted_model()) as api:
        kept, begun, sent_ahead = connect(api, HEALTH), connect(api, HEALTH), connect(api, HEALTH + b"GET")
        assert [reply_on(connection)[0] for connection in (kept, begun, sent_ahead)] == [200] * 3
        begun.sendall(b"GET")
        assert reply_on(begun)[0] == 408
        rest_of(sent_ahead)
        kept.sendall(HEALTH)
        assert reply_on(kept)[0] == 200


@pytest.mark.parametrize(
    "start",
    [HEALTH[:-2] + b"X: ", b"POST /health HTTP/1.1\r\nContent-Length: 9999\r\n\r\n"],
    ids=["head", "refused body"],
)
def test_dribbling_does_not_put_the_deadline_off(scripted_model, monkeypatch, connect, start):
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.3)
    with serving(scripted_model()) as api:
        connection = connect(api, start)
        with pytest.raises(ConnectionError):
            wait_until(lambda: connection.sendall(b"a"))


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (HEALTH[:-2] + b"X: " + b"a" * (connections.HEAD_BYTES - len(HEALTH) - 5) + b"\r\n\r\n", 200),
        (HEALTH[:-2] + b"X: " + b"a" * connections.HEAD_BYTES, 431),
        (b"GET /" + b"a" * connections.HEAD_BYTES, 431),
        (HEALTH[:-2] + b"X: a\r\n" * connections.HEADERS + b"\r\n", 431),
        (b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n" + b"X: a\r\n" * 300, 431),
        (b"Hello?\r\n\r\n", 400),
        (b"CONNECT x:1 HTTP/1.1\r\n\r\n", 400),
    ],
    ids=["largest", "long header", "long URL", "many headers", "many trailers", "not HTTP", "tunnel"],
)
def test_a_head_has_a_size(scripted, connect, sent, status):
    got, body = reply_on(connect(scripted, sent))
    assert (got, "error" in body) == (status, status != 200)


def test_an_offer_to_upgrade_is_passed_over_and_the_body_read(scripted):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAA"}
    body = json.dumps({"prompt": "Hello " * 20_000}).encode()
    plain = scripted.http.post("/tokenize", content=body).json()
    for content in (body, iter([body])):
        assert scripted.http.post("/tokenize", content=content, headers=offer).json()["tokens"] == plain["tokens"]


def test_requests_sent_ahead_are_answered_but_do_not_pile_up(scripted, connect):
    last = HEALTH[:-2] + b"Connection: close\r\n\r\n"
    assert rest_of(connect(scripted, HEALTH * 9 + last)).count(b"200 OK") == 10
    assert rest_of(connect(scripted, HEALTH * 999 + last)).count(b"200 OK") <= connections.PIPELINED_REQUESTS


def test_work_stops_when_a_client_leaves_with_another_request_sent_ahead(scripted):
    say(scripted, gate := threading.Event(), "Hello")
    with scripted.open_socket() as connection:
        wait_until(lambda: scripted.model.engine.jobs)
        connection.sendall(HEALTH)
    wait_until(lambda: last_job(scripted).abandoned, 5)
    gate.set()


@pytest.mark.parametrize("sent", [b"", HEALTH, HALF_A_BODY], ids=["silent", "idle", "half a body"])
def test_at_the_cap_the_longest_silent_make_way(scripted_model, monkeypatch, connect, caplog, sent):
    monkeypatch.setattr(connections, "connection_cap", lambda *_: 20)
    with serving(scripted_model(), drain_timeout=0.1) as api, contextlib.ExitStack() as stack:
        say(api, gate := threading.Event(), "Hello")
        running = stack.enter_context(api.open_socket())
        wait_until(lambda: api.in_flight)
        crowd = [stack.enter_context(connect(api, sent)) for _ in range(60)]
        assert reply_on(connect(api, HEALTH))[0] == 200
        for connection in crowd[:10]:
            rest_of(connection)
        gate.set()
        assert reply_on(running)[0] == api.post().status_code == 200
    assert caplog.text.count("The cap of 20 connections has been reached") == 1


def test_when_all_are_busy_a_request_gets_a_429_and_a_probe_its_answer(scripted_model, monkeypatch, connect):
    monkeypatch.setattr(connections, "connection_cap", lambda *_: 3)
    with serving(scripted_model()) as api, contextlib.ExitStack() as stack:
        say(api, gate := threading.Event(), "Hello")
        running = [stack.enter_context(api.open_socket()) for _ in range(3)]
        wait_until(lambda: api.in_flight == 3)
        assert ((refused := api.post()).status_code, refused.headers["retry-after"]) == (429, "1")
        assert reply_on(connect(api, HEALTH))[0] == 200
        gate.set()
        assert [reply_on(connection)[0] for connection in running] == [200] * 3


def test_a_crowd_is_accepted_in_few_turns_of_the_loop(scripted, monkeypatch, connect):
    gate, turns, made = threading.Event(), [], connections.Connection.connection_made

    def noted(connection, transport):
        assert gate.wait(20)  # until the whole crowd is in the kernel's queue
        if not turns or turns[-1] is None:
            connection.loop.call_soon(turns.append, None)
        turns.append(connection)
        made(connection, transport)

    monkeypatch.setattr(connections.Connection, "connection_made", noted)
    *_, last = [connect(scripted, HEALTH) for _ in range(100)]
    gate.set()
    assert reply_on(last)[0] == 200
    assert turns.count(None) < 25


def test_the_cap_follows_the_queues_and_the_file_limit():
    def cap(files, queue):
        return connections.connection_cap(Settings(models=[ModelEntry(model="a")], max_num_queued_reqs=queue), files)

    assert [cap(65536, 1024), cap(65536, 5000), cap(1024, 1024)] == [4096, 10_000, 768]


def test_unread_replies_are_bounded_together(scripted_model, monkeypatch, connect, caplog):
    monkeypatch.setattr(connections, "UNREAD_BYTES", 1 << 20)
    with serving(scripted_model()) as api:
        large = {"input": "Hi", "metadata": {"note": "x" * (12 << 20)}}  # more than the kernel will hold
        stored = api.http.post("/v1/responses", json=large).json()["id"]
        request = f"GET /v1/responses/{stored} HTTP/1.1\r\nHost: x\r\n\r\n".encode()
        older, newer = connect(api, request), connect(api)
        older.recv(1)
        newer.sendall(request)
        wait_until(lambda: "replies unread" in caplog.text)
        assert len(rest_of(older)) < 12 << 20
        assert reply_on(newer)[1]["metadata"] == large["metadata"]
