"""Talks to a running daemon."""

import ipaddress
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from manymodal.cli.terminal import CommandError

Json = dict[str, Any]

# A stream has pings, but none flow before the daemon has downloaded a model's tokenizer and read the media.
_STREAM_TIMEOUT = httpx.Timeout(None, connect=5)
_TIMEOUT = httpx.Timeout(20, connect=5)


class KeyRefused(CommandError):
    pass


def _root(url: str) -> httpx.URL:
    """The scheme and /v1 may be there or not."""
    try:
        root = httpx.URL((url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1"))
        if root.scheme in ("http", "https") and root.host and 0 <= (root.port or 0) <= 65535:
            return root
    except httpx.InvalidURL:
        pass
    raise CommandError(f"'{url}' is not an address such as http://127.0.0.1:8000.")


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost"


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        self._root = root = _root(url)
        headers = {b"authorization": f"Bearer {key.strip()}".encode()} if key and key.strip() else {}
        self.is_local = _is_local(root.host)
        # A proxy would take a local address for its own. SSL_CERT_FILE counts either way.
        try:
            verify = httpx.create_ssl_context() if root.scheme == "https" else True
        except OSError as error:
            raise CommandError(f"The certificates in SSL_CERT_FILE cannot be read: {error}.") from None
        self._http = httpx.Client(
            base_url=root, headers=headers, timeout=_TIMEOUT, trust_env=not self.is_local, verify=verify
        )

    def models(self) -> list[Json]:
        return self._listing("/v1/models")

    def model_states(self) -> list[Json]:
        return self._listing("/admin/models")

    def change(self, method: str, path: str, body: Json | None) -> Json:
        """It takes as long as the daemon's downloads and loads do."""
        try:
            with self._call(method, path, json=body, timeout=_STREAM_TIMEOUT) as response:
                return dict(json.loads(response.read()))
        except KeyRefused:
            raise KeyRefused(
                "The admin key is missing or wrong. Give it with --admin-key or MANYMODAL_ADMIN_KEY."
            ) from None
        except (ValueError, TypeError):
            raise self._not_a_daemon() from None

    @contextmanager
    def chat(self, body: Json) -> Iterator[tuple[int, Iterator[Json]]]:
        """How many messages the model will not see, and each chunk's choice. Leaving early cancels the work."""
        content, headers = json.dumps(body | {"stream": True}), {"content-type": "application/json"}
        with self._call("POST", "/v1/chat/completions", content=content, headers=headers, timeout=_STREAM_TIMEOUT) as r:
            yield int(r.headers.get("x-manymodal-dropped-turns", 0)), _choices(r)

    def _listing(self, path: str) -> list[Json]:
        with self._call("GET", path) as response:
            try:  # reading each id here is what finds out that it is missing
                return [entry | {"id": entry["id"]} for entry in json.loads(response.read())["data"]]
            except (ValueError, LookupError, TypeError):
                raise self._not_a_daemon() from None

    def _not_a_daemon(self) -> CommandError:
        return CommandError(f"What answers at {self._root} is not a manymodal daemon. Check --url.")

    @contextmanager
    def _call(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                advice = "To trust it, name its file or its issuer's in SSL_CERT_FILE"
                raise CommandError(f"The certificate of {self._root} was refused ({error}). {advice}.") from error
            advice = "Start one with 'manymodal serve MODEL', or give its address with --url"
            raise CommandError(f"No daemon answers at {self._root} ({error}). {advice}.") from error
        except httpx.HTTPError as error:
            may_be_tls = self._root.scheme == "http" and "without sending a response" in str(error)
            advice = " If it serves HTTPS, start --url with https://." if may_be_tls else ""
            raise CommandError(f"The connection to {self._root} failed: {str(error).rstrip('.')}.{advice}") from error

    def _refusal(self, response: httpx.Response) -> CommandError:
        if response.status_code == 401:
            return KeyRefused("The API key is missing or wrong. Give it with --api-key or MANYMODAL_API_KEY.")
        try:
            return CommandError(json.loads(response.read())["error"]["message"])
        except (ValueError, LookupError, TypeError):
            return CommandError(
                f"{response.url} answered {response.status_code} {response.reason_phrase}. Check --url."
            )


def _choices(response: httpx.Response) -> Iterator[Json]:
    unfinished = b""
    for piece in response.iter_bytes():  # iter_lines would also break at a U+2028 in the reply
        *lines, unfinished = (unfinished + piece).split(b"\n")
        for data in (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:")):
            if data == b"[DONE]":
                return
            if "error" in (chunk := json.loads(data)):
                raise CommandError(chunk["error"]["message"])
            yield from chunk["choices"]
    raise CommandError("The connection closed before the reply was finished.")
