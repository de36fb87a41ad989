"""Media URLs. The only server contacted is a mock that this module starts on loopback."""

import base64
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from manymodal.core.errors import InvalidRequest
from manymodal.media import fetch as fetching
from manymodal.media.fetch import FetchPolicy, fetch, is_public
from manymodal.media.loader import MediaLoader

DATA = bytes(range(250, 256)) * 11 + b"x"
ENCODED = base64.b64encode(DATA).decode()
ALLOWED = FetchPolicy(allow_private_addresses=True, max_bytes=100_000, deadline=1)
REDIRECTS = {"/moved": "/file", "/loop": "/loop", "/to-disk": "file:///nothing"}


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["host"]))
        self.send_response(302 if self.path in REDIRECTS else 404 if self.path == "/missing" else 200)
        self.send_header("location", REDIRECTS.get(self.path, ""))
        self.end_headers()
        with contextlib.suppress(OSError):
            for _ in range({"/drip": 100, "/huge": 10_000}.get(self.path, 1)):
                self.wfile.write(DATA)
                time.sleep(0.05 if self.path == "/drip" else 0)

    def log_message(self, *args):
        pass


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{ENCODED}",
        f"data:;base64,{ENCODED.rstrip('=')}",
        f"DATA:text/plain;charset=utf-8;base64,{ENCODED[:40]}\r\n{ENCODED[40:]}\n",
        f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode()}",
        f"data:image/png;base64,{ENCODED.replace('/', '%2F')}",
    ],
)
def test_data_urls_as_people_write_them(url):
    assert fetch(url, "here", FetchPolicy()) == DATA


def test_a_redirect_is_followed_under_the_urls_own_host_name(mock):
    host = f"localhost:{mock.server_port}"
    assert fetch(f"http://{host}/moved", "here", ALLOWED) == DATA
    assert mock.seen == [("/moved", host), ("/file", host)]


@pytest.mark.parametrize(
    ("path", "reason"),
    [("/missing", "404"), ("/loop", "redirects"), ("/to-disk", "only data:"), ("/drip", "1 s"), ("/huge", "larger")],
)
def test_a_bad_download_is_refused(mock, path, reason):
    with pytest.raises(InvalidRequest, match=reason):
        fetch(mock.url + path, "here", ALLOWED)


def test_a_private_address_is_not_contacted_unless_allowed(mock):
    with pytest.raises(InvalidRequest, match="--allow-private-media"):
        fetch(f"{mock.url}/file", "here", FetchPolicy())
    assert mock.seen == []


def test_each_hop_of_a_redirect_is_checked(mock, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(fetching, "is_public", lambda address: next(verdicts))
    with pytest.raises(InvalidRequest, match="private address"):
        fetch(f"{mock.url}/moved", "here", FetchPolicy())
    assert [path for path, _ in mock.seen] == ["/moved"]


def test_files_are_refused_alike_whether_or_not_they_exist(tmp_path):
    (present := tmp_path / "present").write_bytes(DATA)
    for url in (str(present), present.as_uri(), (tmp_path / "absent").as_uri()):
        with pytest.raises(InvalidRequest, match=r"^here: only data:, http: and https: URLs are accepted\.$"):
            fetch(url, "here", ALLOWED)


def test_an_allowed_folder_holds_against_dots_and_symlinks(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (inside := folder / "a b.png").write_bytes(DATA)
    (outside := tmp_path / "media-private").write_bytes(DATA)
    (folder / "link").symlink_to(outside)
    policy = FetchPolicy(local_folder=folder)
    assert fetch(inside.as_uri(), "here", policy) == fetch(str(inside), "here", policy) == DATA
    messages = set()
    for url in (
        outside,
        folder / "link",
        f"{folder}/../media-private",
        f"{folder.as_uri()}/%2e%2e/media-private",
        folder,
    ):
        with pytest.raises(InvalidRequest) as raised:
            fetch(str(url), "here", policy)
        messages.add(raised.value.message)
    with pytest.raises(InvalidRequest) as raised:
        fetch(str(folder / "absent"), "here", policy)
    assert messages == {raised.value.message}


def test_a_url_whose_content_changes_gives_the_new_content(mock, monkeypatch):
    def load():
        return loader.load([f"{mock.url}/file"], "here", None, lambda data: ([], data))

    loader = MediaLoader(ALLOWED)
    first = load()
    assert load() is first
    monkeypatch.setitem(globals(), "DATA", b"changed")
    assert (load().facts, load().key == first.key) == (b"changed", False)


def test_which_addresses_count_as_public():
    private = "127.0.0.1 10.1.2.3 192.168.0.1 169.254.0.9 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fe80::1 fc00::1"
    disguised = "::ffff:127.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    assert not any(map(is_public, f"{private} {disguised}".split()))
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1"]))
