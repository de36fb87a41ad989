"""The commands."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer import Option

from manymodal.cli.flags import read_flags
from manymodal.core.errors import LoadError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _with_serving_flags(command: Callable[..., None]) -> Callable[..., None]:
    """typer reads a command's flags from its signature, so those of `read_flags` go in place of **flags."""
    *own, _ = inspect.signature(command).parameters.values()
    *shared, _ = inspect.signature(read_flags).parameters.values()
    parameters = [*shared, *own]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@contextmanager
def _errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


@app.callback()
def manymodal() -> None:
    """An OpenAI-compatible server for text, vision and audio models."""


@app.command()
@_with_serving_flags
def serve(**flags: Any) -> None:
    """Serve models on one port. Flags beat MANYMODAL_* variables, which beat the config file."""
    from manymodal.cli.daemon import run_daemon

    with _errors_in_one_line():
        if not run_daemon(read_flags(**flags)):
            raise typer.Exit(1)


@app.command()
@_with_serving_flags
def cluster(
    *,
    address: Annotated[str | None, Option(help="A running Ray, such as auto. [default: start one here]")] = None,
    replicas: Annotated[int | None, Option(help="Copies of each model, or the fewest. [default: 1]")] = None,
    max_replicas: Annotated[int | None, Option(help="Scale up to this many under load.")] = None,
    **flags: Any,
) -> None:
    """Serve the same models and routes on Ray Serve."""
    from manymodal.cli.cluster import run_cluster

    with _errors_in_one_line():
        run_cluster(read_flags(**flags, replicas=replicas, max_replicas=max_replicas), address)
