"""`manymodal add`, `change`, `remove` and `reload`: they change what a running daemon serves."""

import json
import sys
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

from typer import Argument, Option

from manymodal.cli.daemon_options import Url, talking_to
from manymodal.cli.terminal import CommandError, harmless, note
from manymodal.cli.vllm_flags import json_value
from manymodal.config.setting_values import KEYS_OF_JSON
from manymodal.core.model_name import found_in

if TYPE_CHECKING:
    from manymodal.cli.client import Client, Json

AdminKey = Annotated[
    str | None, Option("--admin-key", "--api-key", envvar="MANYMODAL_ADMIN_KEY", help="The daemon's admin key.")
]
Name = Annotated[str, Argument(metavar="NAME", help="As 'manymodal models' lists it.")]

_KEYS_HELP = "A key of a model's entry, such as pinned=true, max_model_len=8k or sampling.temperature=0."
_PATH_KEYS = ("model", "draft_model", "tokenizer", "chat_template", "adapters")
_PROGRESS_SECONDS = 2


def _keys(texts: Sequence[str]) -> "Json":
    """A value is text, as in the config file, unless it is a JSON list or object. An empty one is null."""
    keys: Json = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise CommandError(f"Write KEY=VALUE, such as max_model_len=8k, not '{text[:80]}'.")
        outer, _, inner = key.partition(".")
        outer, given = outer.replace("-", "_"), _value(key, value)
        if inner and not isinstance(keys.setdefault(outer, {}), dict):
            raise CommandError(f"{key} is given, but {outer} has a value of its own.")
        keys[outer] = keys[outer] | {inner: given} if inner else given
    return keys


def _value(key: str, text: str) -> Any:
    key = key.replace("-", "_")
    if key.startswith(tuple(f"{outer}." for outer in KEYS_OF_JSON)):
        try:
            return json.loads(text)
        except ValueError:
            return text or None
    return json_value(key, text) if text.startswith(("{", "[")) and key != "chat_template" else text or None


def _from_here(client: "Client", path: Any) -> Any:
    """A daemon on this machine may run in another folder."""
    if isinstance(path, dict):
        return {name: _from_here(client, value) for name, value in path.items()}
    return (client.is_local and isinstance(path, str) and found_in(Path.cwd(), path)) or path


def _with_paths_from_here(client: "Client", keys: "Json") -> "Json":
    return {key: _from_here(client, value) if key in _PATH_KEYS else value for key, value in keys.items()}


def _route(kind: str, name: str) -> str:
    return f"/admin/{kind}/{quote(name, safe='').replace('.', '%2E')}"  # a name may be a path, dots and all


def _send(client: "Client", method: str, route: str, body: "Json | None" = None) -> "Json":
    """While it waits, a terminal is shown what is being downloaded."""
    from manymodal.cli.models import show_state

    answer: Future[Json] = Future()

    def call() -> None:
        try:
            answer.set_result(client.change(method, route, body))
        except BaseException as error:
            answer.set_exception(error)

    (caller := Thread(target=call, daemon=True)).start()
    while True:
        caller.join(_PROGRESS_SECONDS)
        if answer.done():
            return answer.result()
        for state in client.model_states() if sys.stderr.isatty() else ():
            if state.get("pending") and state["state"] != "unloaded":
                note(f"{state['id']}: {show_state(state)}")


def _report(status: "Json") -> None:
    kind = f"an adapter of {status['parent']}" if status.get("parent") else "served"
    when = "is loaded" if status.get("state") == "loaded" else "loads at its first request"
    print(harmless(f"{status.get('id')} is {kind}, and {when}."), flush=True)


def add(
    model: Annotated[str, Argument(metavar="[NAME=]MODEL", help="A hub id, a folder or a GGUF file.")],
    keys: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help=_KEYS_HELP)] = None,
    adapter_of: Annotated[str | None, Option(metavar="BASE", help="Add it as a LoRA adapter of this model.")] = None,
    replace: Annotated[bool, Option("--replace", help="Take the place of what has this name now.")] = False,
    url: Url = None,
    admin_key: AdminKey = None,
) -> None:
    """Add a model or an adapter to a running daemon."""
    from manymodal.config.settings import parse_entry

    with talking_to(url, admin_key) as client:
        entry = parse_entry(model)
        body = _with_paths_from_here(client, {"name": entry["model"]} | entry | _keys(keys or ()))
        if adapter_of:
            if keys:
                raise CommandError(f"An adapter has no keys of its own. Change those of {adapter_of}.")
            body = {"name": body["name"], "path": body["model"], "parent": adapter_of}
        kind = "adapters" if adapter_of else "models"
        method, route = ("PUT", _route(kind, str(body["name"]))) if replace else ("POST", f"/admin/{kind}")
        _report(_send(client, method, route, body))


def change(
    name: Name,
    keys: Annotated[list[str], Argument(metavar="KEY=VALUE...", help=f"{_KEYS_HELP} KEY= takes one out.")],
    url: Url = None,
    admin_key: AdminKey = None,
) -> None:
    """Change some keys of a model's entry on a running daemon."""
    with talking_to(url, admin_key) as client:
        _report(_send(client, "PATCH", _route("models", name), _with_paths_from_here(client, _keys(keys))))


def remove(name: Name, url: Url = None, admin_key: AdminKey = None) -> None:
    """Stop serving a model or an adapter. Its requests finish, and its files stay."""
    with talking_to(url, admin_key) as client:
        _send(client, "DELETE", _route("models", name))
        print(harmless(f"{name} is no longer served."), flush=True)


def reload(url: Url = None, admin_key: AdminKey = None) -> None:
    """Have a running daemon read its config file again, as SIGHUP does."""
    with talking_to(url, admin_key) as client:
        summary = _send(client, "POST", "/admin/reload")
        lines = [f"{key.replace('_', ' ').capitalize()}: {', '.join(names)}" for key, names in summary.items() if names]
        print(harmless("\n".join(lines) or "Nothing has changed."), flush=True)


COMMANDS = (add, change, remove, reload)
