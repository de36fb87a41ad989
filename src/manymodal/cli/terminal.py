"""Writes what a model or a server said, without letting it command the terminal."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from manymodal.core.errors import LoadError

# Control characters but for tab and newline, and the marks that reorder the text around them.
_COMMANDS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


class CommandError(Exception):
    """A command cannot do what was asked. The user sees this as one line."""


def harmless(text: str) -> str:
    """Each such character is spelled out, so that nothing is hidden either."""
    return _COMMANDS.sub(lambda match: ascii(match[0])[1:-1], text)


def note(text: str, *, nl: bool = True) -> None:
    """On standard error, so that a pipe gets only the answer."""
    typer.secho(harmless(text), err=True, dim=True, nl=nl)


def show_error(error: Exception) -> None:
    typer.echo(f"Error: {harmless(' '.join(str(error).splitlines()))}", err=True)


@contextmanager
def errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except (LoadError, CommandError) as error:
        show_error(error)
        raise typer.Exit(1) from None
