"""The options of the commands that talk to a running daemon."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Option

from manymodal.cli.terminal import errors_in_one_line
from manymodal.config.port_variable import local_port

if TYPE_CHECKING:
    from manymodal.cli.client import Client

Url = Annotated[
    str | None, Option(envvar="MANYMODAL_URL", help="The daemon's address. [default: http://127.0.0.1:8000]")
]


@contextmanager
def talking_to(url: str | None, key: str | None) -> Iterator["Client"]:
    from manymodal.cli.client import Client  # late, so that --help is quick

    with errors_in_one_line():
        yield Client(url or f"http://127.0.0.1:{local_port()}", key)
