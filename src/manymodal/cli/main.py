"""The commands."""

import inspect
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from manymodal.cli import catalog_commands
from manymodal.cli.daemon_options import Url, talking_to
from manymodal.cli.flags import read_flags
from manymodal.cli.signals import exit_at_signals
from manymodal.cli.terminal import CommandError, errors_in_one_line
from manymodal.cli.vllm_syntax import rewrite
from manymodal.config.setting_values import HubName

if TYPE_CHECKING:
    from manymodal.config.settings import Settings

log = logging.getLogger(__name__)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _with_serving_flags(command: Callable[..., None]) -> Callable[..., None]:
    """typer reads a command's flags from its signature, so those of `read_flags` go in place of **flags."""
    *own, _ = inspect.signature(command).parameters.values()
    *shared, _ = inspect.signature(read_flags).parameters.values()
    parameters = [*shared, *own]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print("manymodal", version("manymodal"))
        raise typer.Exit


Version = Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")]


class _TakesVllmSyntax(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [option for option in self.params if isinstance(option, TyperOption) and not option.is_flag]
        with errors_in_one_line():
            words, ctx.meta["unneeded"] = rewrite(args, {name for option in options for name in option.opts})
        return super().parse_args(ctx, words)


def _log_what_does_nothing(context: typer.Context, settings: "Settings") -> None:
    from manymodal.server.logs import start_logging

    is_left_open = os.environ.get("VLLM_API_KEY") and not settings.api_key
    if (unneeded := context.meta["unneeded"]) or is_left_open:
        start_logging(settings.log_format)
    if unneeded:
        note = " A checkpoint's own code is never run." if "--trust-remote-code" in unneeded else ""
        log.info("These flags are not needed, and do nothing: %s.%s", ", ".join(unneeded), note)
    if is_left_open:
        log.warning("VLLM_API_KEY is not read, so requests need no key. Set MANYMODAL_API_KEY instead.")


@app.callback()
def manymodal(version: Version = False) -> None:
    """An OpenAI-compatible server for text, vision and audio models."""


@app.command(cls=_TakesVllmSyntax)
@_with_serving_flags
def serve(*, context: typer.Context, version: Version = False, **flags: Any) -> None:
    """Serve models on one port. Flags beat MANYMODAL_* variables, which beat the config file."""
    exit_at_signals()
    from manymodal.cli.daemon import run_daemon

    with errors_in_one_line():
        settings = read_flags(**flags)
        _log_what_does_nothing(context, settings)
        run_daemon(settings, partial(read_flags, **flags) if flags["config"] else None)
    raise typer.Exit(1)


@app.command(cls=_TakesVllmSyntax)
@_with_serving_flags
def cluster(
    *,
    context: typer.Context,
    address: Annotated[str | None, Option(help="A running Ray, such as auto. [default: start one here]")] = None,
    replicas: Annotated[int | None, Option(help="Copies of each model, or the fewest. [default: 1]")] = None,
    max_replicas: Annotated[int | None, Option(help="Scale up to this many under load.")] = None,
    **flags: Any,
) -> None:
    """Serve the same models and routes on Ray Serve."""
    exit_at_signals()
    from manymodal.cli.cluster import run_cluster

    with errors_in_one_line():
        settings = read_flags(**flags, replicas=replicas, max_replicas=max_replicas)
        _log_what_does_nothing(context, settings)
        run_cluster(settings, address, has_config=bool(flags["config"]))


@app.command()
def chat(
    message: Annotated[str | None, Argument(help="Ask this, after any piped input, and leave.")] = None,
    model: Annotated[
        str | None, Option("--model", "-m", help="A served model. [default: the first that takes the files]")
    ] = None,
    files: Annotated[
        list[Path] | None,
        Option("--file", "-f", metavar="PATH", help="An image, audio, video, PDF or text file. May be repeated."),
    ] = None,
    low_detail: Annotated[bool, Option("--low-detail", help="Show images small, which is faster.")] = False,
    system_prompt: Annotated[str | None, Option(help="A system message to start with.")] = None,
    temperature: Annotated[float | None, Option(min=0, max=2, help="[default: the model's]")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="For each reply. [default: the rest of the context]")] = None,
    url: Url = None,
    api_key: Annotated[str | None, Option(envvar="MANYMODAL_API_KEY", help="The daemon's key, if it has one.")] = None,
) -> None:
    """Chat with a model on a running daemon."""
    from manymodal.cli.chat import run_chat

    options = {"temperature": temperature, "max_tokens": max_tokens}
    with talking_to(url, api_key) as client:
        run_chat(client, message, model, files or [], system_prompt, options, low_detail=low_detail)


@app.command()
def models(
    url: Url = None,
    api_key: Annotated[
        str | None,
        Option(envvar=["MANYMODAL_ADMIN_KEY", "MANYMODAL_API_KEY"], help="The daemon's admin key, or its API key."),
    ] = None,
) -> None:
    """List a running daemon's models: loaded or not, engine and memory."""
    from manymodal.cli.models import list_models

    with talking_to(url, api_key) as client:
        list_models(client)


for command in catalog_commands.COMMANDS:
    app.command()(command)


@app.command()
def pull(
    models: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help="Hub ids.")] = None,
    config: Annotated[Path | None, Option(envvar="MANYMODAL_CONFIG", help="Pull this file's models.")] = None,
    hub: Annotated[HubName | None, Option(help="Where model ids are looked up. [default: huggingface]")] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    hf_token: Annotated[str | None, Option(help="For private and gated models. [default: HF_TOKEN]")] = None,
) -> None:
    """Download models, so that they can be served at once or offline."""
    exit_at_signals()
    from manymodal.cli.pull import pull_models
    from manymodal.config.configure import load_settings

    flags = {"models": models or None, "hub": hub, "revision": revision, "hf_token": hf_token}
    with errors_in_one_line():
        if not (models or config or os.environ.get("MANYMODAL_MODELS")):
            raise CommandError("Name a model, such as: manymodal pull HuggingFaceTB/SmolLM2-360M-Instruct")
        if not pull_models(load_settings(flags, config)):
            raise typer.Exit(1)
