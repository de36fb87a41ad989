"""Starts the daemon: takes the port, loads the models, says how to reach them, and serves."""

import asyncio
import gc
import json
import logging
import shlex
import signal
import socket
import sys
from typing import TYPE_CHECKING

from manymodal.core.errors import LoadError
from manymodal.runtime.settings import Settings
from manymodal.server.logs import adopt_library_logs, log_in_the_background, start_logging

if TYPE_CHECKING:
    from manymodal.runtime.catalog import Catalog


def run_daemon(settings: Settings) -> bool:
    """False if there was nothing to serve, in which case the log says why."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # an orderly exit would wait for a download
    start_logging(settings.log_format)
    # The port comes first, so that a busy one fails before the slow imports and downloads.
    with bind(settings.host, settings.port) as listener:
        from manymodal.runtime.catalog import Catalog
        from manymodal.runtime.hardware import fit_threads_to_quota
        from manymodal.runtime.source import ModelSource
        from manymodal.server.app import create_server

        fit_threads_to_quota()
        adopt_library_logs(settings.log_format)
        catalog = Catalog([ModelSource(entry, settings) for entry in settings.models], settings)
        server = create_server(catalog)
        gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
        # A step gives up the GIL dozens of times, and would wait the default 5 ms for it whenever a thread parses.
        sys.setswitchinterval(0.0005)
        try:
            if not asyncio.run(catalog.preload()):
                return False
            try:
                listener.listen()
            except OSError as error:  # another process took the port while the models loaded
                raise _port_error(settings.host, settings.port, error) from error
            _announce(catalog, listener.getsockname()[1])
            log_in_the_background()
            server.run([listener])
            return True
        finally:
            catalog.close()


def _port_error(host: str, port: int, error: OSError) -> LoadError:
    return LoadError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another with --host or --port.")


def bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise _port_error(host, port, error) from error
    return listener


def url_of(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def _announce(catalog: "Catalog", port: int) -> None:
    settings = catalog.settings
    url = url_of(settings.host, port)
    if settings.log_format == "json":
        return logging.getLogger(__name__).info("manymodal is serving at %s", url)
    lines = ["", f"manymodal is serving at {url}", ""]
    for slot in catalog:
        engine = slot.model.engine if slot.model else None
        state = f"engine {engine.name}, {engine.description}" if engine else "loads at its first request"
        lines += [f"  {slot.name}", f"    {'failed to load, as logged above' if slot.last_error else state}"]

    page = url.removesuffix("v1")
    print("\n".join([*lines, "", f"Open {page} in a browser, or try:", "", *_examples(catalog, url), ""]), flush=True)


def _examples(catalog: "Catalog", url: str) -> list[str]:
    """Commands that suit the first model that is loaded."""
    slot = next((slot for slot in catalog if slot.model), catalog.default)
    job = known.jobs[0] if (known := slot.known_description()) else "chat"
    key = ' -H "Authorization: Bearer $MANYMODAL_API_KEY"' if catalog.settings.api_key else ""

    def post(route: str, **fields: object) -> str:
        body = shlex.quote(json.dumps({"model": slot.name, **fields}))
        return f"  curl {url}/{route} -H 'Content-Type: application/json'{key} \\\n    -d {body}"

    if job == "transcription":
        model = shlex.quote(f"model={slot.name}")
        return [f"  curl {url}/audio/transcriptions{key} \\\n    --form-string {model} -F file=@speech.wav"]
    if job == "embedding":
        return [post("embeddings", input="Hello!")]
    if slot.model and not slot.model.family.chats_about_text:
        return [post("completions", prompt="Once upon a time", max_tokens=64)]
    hello = [{"role": "user", "content": "Hello!"}]
    return [f"  manymodal chat --url {url}", post("chat/completions", messages=hello, max_tokens=64)]
