"""Starts the daemon: takes the port, loads the models, says how to reach them, and serves."""

import gc
import json
import shlex
import socket
from typing import TYPE_CHECKING

from manymodal.core.errors import LoadError
from manymodal.runtime.settings import Settings

if TYPE_CHECKING:
    from manymodal.runtime.catalog import Catalog


def run_daemon(settings: Settings) -> None:
    # The port comes first, so that a busy one fails before the slow imports and downloads.
    with _bind(settings.host, settings.port) as listener:
        from manymodal.runtime.catalog import Catalog
        from manymodal.runtime.hardware import fit_threads_to_quota
        from manymodal.runtime.loader import load_model
        from manymodal.server.app import create_server

        fit_threads_to_quota()
        catalog = Catalog([load_model(entry, settings) for entry in settings.models])
        server = create_server(catalog, settings.api_key)
        gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
        try:
            try:
                listener.listen()
            except OSError as error:  # another process took the port while the models loaded
                raise _port_error(settings.host, settings.port, error) from error
            print(_banner(catalog, settings, listener.getsockname()[1]), flush=True)
            server.run([listener])
        finally:
            catalog.close()


def _port_error(host: str, port: int, error: OSError) -> LoadError:
    return LoadError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another with --host or --port.")


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise _port_error(host, port, error) from error
    return listener


def _banner(catalog: "Catalog", settings: Settings, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    lines = ["", f"manymodal is serving at {url}", ""]
    for model in catalog:
        lines += [f"  {model.name}", f"    engine {model.engine.name}, {model.engine.description}"]

    model = catalog.default
    chat = model.family.chats_about_text
    route = "chat/completions" if chat else "completions"
    question = {"messages": [{"role": "user", "content": "Hello!"}]} if chat else {"prompt": "Once upon a time"}
    body = shlex.quote(json.dumps({"model": model.name, **question, "max_tokens": 64}))
    key = ' -H "Authorization: Bearer $MANYMODAL_API_KEY"' if settings.api_key else ""
    curl = f"  curl {url}/{route} -H 'Content-Type: application/json'{key} \\\n    -d {body}"
    return "\n".join([*lines, "", "Try it:", "", curl, ""])
