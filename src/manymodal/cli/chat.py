"""`manymodal chat`: one answer if there is a message or piped input, and otherwise a prompt."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path

from manymodal.cli import attachments
from manymodal.cli.client import Client, Json
from manymodal.cli.conversation import Conversation, choose_model
from manymodal.cli.prompt import converse
from manymodal.cli.terminal import CommandError


def run_chat(
    client: Client,
    message: str | None,
    model: str | None,
    files: Sequence[Path],
    system_prompt: str | None,
    options: Json,
    *,
    low_detail: bool,
) -> None:
    attached = [attachments.from_file(path) for path in files]
    models = client.models()
    if model is None and any(message == served["id"] for served in models):
        raise CommandError(f"That is a model, where a message belongs. Choose it with: --model {message}")
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    if is_piped and (data := sys.stdin.buffer.read(attachments.READ_BYTES)):
        piped = attachments.from_bytes("Standard input", data)
        if piped.kind == "text":
            message = "\n\n".join(filter(None, (piped.content.rstrip("\r\n"), message)))
        else:
            attached.append(piped)

    model = choose_model(models, model, {attachment.modality for attachment in attached})
    conversation = Conversation(client, model, system_prompt, options, low_detail, attached)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what this locale cannot
    if message is None and not is_piped:
        converse(conversation)
    elif (message and message.strip()) or attached:
        conversation.ask(message or "")
    else:
        raise CommandError("The message is empty. Give one as an argument or on standard input.")
