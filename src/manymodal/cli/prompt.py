"""The prompt of an interactive chat, and its commands."""

import contextlib
import re
import shlex
from pathlib import Path

from manymodal.cli.attachments import from_file
from manymodal.cli.conversation import Conversation, choose_model
from manymodal.cli.terminal import CommandError, note, show_error

_HELP = """\
/file PATH    Attach an image, audio, video, PDF or text file to the next message
/detach       Drop the files that are attached
/model NAME   Go on with another model
/clear        Start a new conversation
/exit         Leave, as Ctrl-D does
Ctrl-C stops a reply, and the Up key brings a message back. To start a message with /, put a space first."""

_COMMAND = re.compile(r"/([A-Za-z?]+)(?:\s+(.*))?", re.DOTALL)  # so that /usr/bin is a message


def _paths(typed: str) -> list[Path]:
    """A terminal quotes or escapes the files that are dropped on it, where a person would not."""
    with contextlib.suppress(ValueError, OSError, RuntimeError):
        if not Path(typed).expanduser().exists():
            return [Path(word) for word in shlex.split(typed)]
    return [Path(typed)]


def _attach(conversation: Conversation, typed: str) -> None:
    if not typed:
        raise CommandError("Name the file, as in: /file photo.jpg")
    files = [from_file(path) for path in _paths(typed)]
    choose_model(conversation.client.models(), conversation.model, {file.modality for file in files})
    conversation.attached += files
    note(f"Attached {', '.join(f'{file.name} ({file.kind})' for file in files)} to your next message.")


def _obey(conversation: Conversation, command: str, argument: str) -> None:
    match command:
        case "file":
            _attach(conversation, argument)
        case "model":
            models = conversation.client.models()
            conversation.model = choose_model(models, argument or conversation.model, conversation.kinds)
            note(f"Chatting with {conversation.model}. Served here: {', '.join(model['id'] for model in models)}.")
        case "detach" if not argument:
            conversation.attached = []
            note("No file is attached.")
        case "clear" if not argument:
            conversation.clear()
            note("This is a new conversation.")
        case "help" | "?":
            note(_HELP)
        case "exit" | "quit" if not argument:
            raise EOFError
        case _:
            raise CommandError(f"'{f'/{command} {argument}'.strip()}' is not a command. /help lists them.")


def _take_turn(conversation: Conversation) -> None:
    try:
        line = input("> ")
    except KeyboardInterrupt:
        return note("\nCtrl-D or /exit leaves.")
    try:
        if command := _COMMAND.fullmatch(line.rstrip()):
            _obey(conversation, command[1].lower(), command[2] or "")
        elif line.strip():
            conversation.ask(line)
            print()
    except KeyboardInterrupt:
        note("Stopped.")
    except CommandError as error:
        show_error(error)


def converse(conversation: Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline  # gives input() editing and history

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are then one message
    note(f"Chatting with {conversation.model}. /help lists the commands, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            with contextlib.suppress(KeyboardInterrupt):  # a second one, while the first is being handled
                _take_turn(conversation)
    print()
