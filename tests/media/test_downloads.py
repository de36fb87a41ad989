"""Downloads on their way through a server. The only host contacted is a mock that this module starts on loopback."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import manymodal
from manymodal.media import downloads
from tests.support.http import error_of, serving, user
from tests.support.pictures import data_url, drawing, encoded
from tests.support.running import load, wait_until

PICTURE = drawing("red", size=(64, 48))
LARGE = encoded(PICTURE) + bytes(1 << 20)


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        if self.path == "/late":
            self.server.gate.wait(30)
        body = LARGE if self.path.startswith(("/large", "/stall")) else encoded(PICTURE)
        with contextlib.suppress(OSError):
            if self.path != "/hang":
                self.send_response(404 if self.path == "/missing" else 200)
                self.end_headers()
                self.wfile.write(body)
            if self.path in ("/hang", "/stall"):
                self.connection.recv(1)  # until the server under test hangs up
        self.server.ended.append(self.path)

    def log_message(self, *args):
        pass


class Host(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def mock():
    with Host(("127.0.0.1", 0), Mock) as server:
        server.seen, server.ended, server.gate = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.gate.set()
        server.shutdown()


@pytest.fixture(scope="module")
def api(tiny_vision, tiny_text):
    folders = {"vision": tiny_vision, "text": tiny_text}
    with serving(*(load(folder, name, allow_private_media=True) for name, folder in folders.items())) as api:
        yield api


def showing(*urls):
    return [user([{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls])]


def test_hanging_urls_hold_no_thread_and_end_with_their_clients(api, mock):
    connections = [api.open_socket(messages=showing(f"{mock.url}/hang")) for _ in range(24)]
    wait_until(lambda: len(mock.seen) == 24)
    api.chat(messages=showing(data_url(PICTURE)))
    api.chat(messages=showing(f"{mock.url}/picture"))
    assert "/hang" not in mock.ended
    for connection in connections:
        connection.close()
    wait_until(lambda: mock.ended.count("/hang") == 24, seconds=10)  # before the downloads' own deadline


def test_counting_tokens_ends_with_its_client_too(api, mock):
    picture = {"type": "image", "source": {"type": "url", "url": f"{mock.url}/hang"}}
    with api.open_socket("/v1/messages/count_tokens", messages=[user([picture])], prompt=None):
        wait_until(lambda: mock.seen)
    wait_until(lambda: mock.ended, seconds=10)


def test_a_url_gives_what_its_bytes_would_and_is_fetched_once(api, mock):
    inline = api.chat(messages=showing(*[data_url(PICTURE)] * 2), temperature=0)
    assert api.chat(messages=showing(*[f"{mock.url}/picture"] * 2), temperature=0)["choices"] == inline["choices"]
    assert mock.seen == ["/picture"]
    assert manymodal.Model(api.model).chat(showing(f"{mock.url}/picture"), max_tokens=1).finish_reason


def test_a_failure_does_not_wait_for_the_downloads_after_it(api, mock):
    error = error_of(api.post(messages=showing(f"{mock.url}/missing", f"{mock.url}/late")))
    assert (error["param"], "404" in error["message"]) == ("messages[0].content[0]", True)
    assert "/late" not in mock.ended


def test_a_failure_waits_for_the_downloads_before_it(api, mock):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(api.post, messages=showing(f"{mock.url}/late", f"{mock.url}/missing"))
        wait_until(lambda: "/missing" in mock.ended)
        api.chat()
        mock.gate.set()
    assert error_of(reply.result())["param"] == "messages[0].content[1]"


def test_what_a_model_cannot_take_is_not_downloaded(api, mock):
    assert "takes only text" in error_of(api.post(model="text", messages=showing(f"{mock.url}/picture")))["message"]
    api.chat(
        model="text", messages=[*showing(f"{mock.url}/hang"), {"role": "assistant", "content": "Red."}, user("Hi")]
    )
    assert mock.seen == []


def test_a_hanging_document_holds_no_thread_either(api, mock):
    asked = {"model": "text", "prompt": None, "input": [user([{"type": "input_file", "file_url": f"{mock.url}/hang"}])]}
    with contextlib.ExitStack() as connections:
        for _ in range(9):
            connections.enter_context(api.open_socket("/v1/responses", **asked))
        wait_until(lambda: len(mock.seen) == 9)
    wait_until(lambda: len(mock.ended) == 9, seconds=10)


def test_downloads_share_a_bound_on_memory(api, mock, monkeypatch):
    monkeypatch.setattr(downloads, "ALL_BYTES", len(LARGE) + 100)
    with api.open_socket(messages=showing(f"{mock.url}/stall")) as connection:
        wait_until(lambda: downloads._Held.total == len(LARGE))
        assert error_of(api.post(messages=showing(f"{mock.url}/large")), 429)["code"] == "queue_full"
        api.chat(messages=showing(f"{mock.url}/picture"))
        connection.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: downloads._Held.total == 0)
    api.chat(messages=showing(f"{mock.url}/large"))
    assert downloads._Held.total == 0


def test_one_requests_downloads_are_bounded_together(api, mock, monkeypatch):
    monkeypatch.setattr(downloads, "REQUEST_BYTES", 3 * len(LARGE) // 2)
    assert "together" in error_of(api.post(messages=showing(f"{mock.url}/large1", f"{mock.url}/large2")))["message"]
