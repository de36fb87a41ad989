"""As much of Hugging Face's protocol as its client needs, on loopback, for one repository that is a folder.

Every change to the folder is a commit, to all branches. `hub.trouble(method, path)` may give a status to answer with
instead, or DROP. `hub.midway(name)` is called when half of a file has been sent.
"""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

DROP = "drop the connection"


def _hashes(files):
    return {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if trouble := hub.trouble(self.command, path):
            return None if trouble == DROP else self.send_error(trouble)
        found = sorted(file for file in hub.folder.rglob("*") if file.is_file())
        files = {file.relative_to(hub.folder).as_posix(): file.read_bytes() for file in found}
        newest = hashlib.sha1(str(_hashes(files)).encode()).hexdigest()
        hub.commits[newest] = files
        commit = next((step for step in path.split("/") if step in hub.commits), newest)
        files, hashes = hub.commits[commit], _hashes(hub.commits[commit])
        status, headers = 200, {"X-Repo-Commit": commit}
        if "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(f), "oid": hashes[n]} for n, f in files.items()]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "org/name", "sha": commit}).encode()
        else:
            name = path.split("/", 5)[5]
            body, headers["ETag"] = files[name], hashes[name]
            if wanted := self.headers.get("Range"):
                if hub.gives_ranges:
                    first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                    headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
                    status, body = 206, body[first : last + 1]
            elif self.command == "GET":
                hub.downloaded.append(name)
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            hub.midway(path.rpartition("/")[2])
            self.wfile.write(body[len(body) // 2 :])

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def local_hub(folder, cache, monkeypatch):
    folder.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.downloaded, hub.gives_ranges = folder, [], True
        hub.commits, hub.trouble, hub.midway = {}, lambda method, path: None, lambda name: None
        url = f"http://127.0.0.1:{hub.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": cache}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", str(value))
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
