"""`manymodal chat`, against a real server."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

from manymodal.cli.attachments import from_bytes
from manymodal.cli.terminal import CommandError
from tests.support import clips, miniatures, pdfs, tokenizers
from tests.support.http import serving
from tests.support.pictures import drawing, encoded
from tests.support.scripting import last_job, last_prompt, say
from tests.support.tools import thinker

PICTURE = encoded(drawing("red"))
# Tests that run as a background job would pass on an ignored SIGINT.
INTERRUPTIBLE = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import manymodal.__main__"


@contextmanager
def at_a_terminal(*words):
    """Yields the process, and a function that types something and then waits for some text."""
    ours, theirs = pty.openpty()
    command, environment = [sys.executable, "-c", INTERRUPTIBLE, *words], os.environ | {"TERM": "xterm"}

    def exchange(typed, awaited):
        os.write(ours, typed.encode())
        shown = b""
        while not all(text.encode() in shown for text in awaited):
            assert select.select([ours], [], [], 30)[0], shown
            shown += os.read(ours, 4096)

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            yield process, lambda typed, *awaited: exchange(typed, awaited)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_a_message_follows_piped_text_and_only_the_answer_is_output(manymodal, scripted_model, tmp_path):
    with serving(scripted_model(thinker(tmp_path))) as api:
        say(api, "<think>", "Hmm.", "</think>", "Two\u2028lines")
        flags = ["--url", f"{api.url}/v1/", "--system-prompt", "Be brief", "--temperature", "0.5"]
        result = manymodal("chat", *flags, "Sum up", input="The log\n")
        assert (result.exit_code, result.stdout, result.stderr.strip()) == (0, "Two\u2028lines\n", "Hmm.")
        assert "Be brief" in last_prompt(api) and "The log\n\nSum up" in last_prompt(api)
        assert last_job(api).sampling.temperature == 0.5
        assert "cut short" in manymodal("chat", "--url", api.url, "--max-tokens", 2, input="Hi").stderr


def test_escape_codes_are_spelled_out_and_a_failure_keeps_what_came(manymodal, scripted):
    say(scripted, "a\x1b]0;b\x07\x9b2J\rc\r\n\td", RuntimeError("\x1b[2J"))
    result = manymodal("chat", "--url", scripted.url, "Hi")
    assert (result.exit_code, result.stdout) == (1, "a\\x1b]0;b\\x07\\x9b2J\\rc\n\td\n")
    assert result.stderr.endswith("RuntimeError: \\x1b[2J\n")


def test_files_go_to_the_first_model_that_takes_them(manymodal, refusal, scripted_model, tiny_vision, tmp_path):
    (picture := tmp_path / "picture").write_bytes(PICTURE)
    (notes := tmp_path / "notes.txt").write_text("Buy milk")
    seer = replace(scripted_model(tiny_vision), name="seer")
    with serving(scripted_model(), seer) as api:
        chat = ["chat", "--url", api.url]
        assert manymodal(*chat, "--low-detail", "-f", picture, "-f", notes, "What?", input=PICTURE).exit_code == 0
        prompt = seer.engine.jobs[-1].prompt
        assert "notes.txt:\nBuy milk" in seer.family.tokenizer.decode(prompt.token_ids)[0]
        assert len(prompt.media) == 2
        assert "cannot take image input. These can: seer." in refusal(*chat, "-m", "scripted", "-f", picture, "What?")
        assert "These are: scripted, seer." in refusal(*chat, "-m", "absent", "Hi")
        assert "--model seer" in refusal(*chat, "seer")
        assert "No such file" in refusal(*chat, "-f", tmp_path / "absent", "What?")
        assert "not an image, audio, video or UTF-8 text" in refusal(*chat, "What?", input=b"\0\1\2\xff" * 9)
        assert "message is empty" in refusal(*chat)
        assert "maximum context length" in refusal(*chat, "long " * 600)


def test_a_pdf_goes_to_a_text_model_from_a_file_or_a_pipe(manymodal, refusal, scripted, tmp_path):
    (report := tmp_path / "report.pdf").write_bytes(pdfs.pdf(pdfs.words("Sales rose.")))
    chat = ["chat", "--url", scripted.url]
    assert manymodal(*chat, "-f", report, "Sum up", input=pdfs.pdf(pdfs.words("Costs fell."))).exit_code == 0
    assert re.search(r"report\.pdf.*Sales rose\..*Costs fell\..*Sum up", last_prompt(scripted), re.DOTALL)
    assert "damaged" in refusal(*chat, "Sum up", input=b"%PDF-1.7 and no more")


def test_a_base_model_is_not_the_default(manymodal, refusal, scripted_model, tmp_path):
    miniatures.text_model(tmp_path, tokenizer=tokenizers.byte_level(None))
    with serving(replace(scripted_model(tmp_path), name="base"), scripted_model()) as api:
        assert manymodal("chat", "--url", api.url, "Hi").stdout == "Hello there\n"
        assert "no chat template" in refusal("chat", "--url", api.url, "-m", "base", "Hi")


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("image", lambda: encoded(drawing("red"), "TIFF")),
        ("audio", lambda: clips.compressed(clips.tone(1), 48000, "webm", "libopus")),
        ("video", lambda: clips.video([0, 90, 180])),
        ("text", lambda: "Größe".encode("utf-8-sig")),
    ],
)
def test_a_files_kind_is_read_from_its_bytes(kind, make):
    assert from_bytes("misnamed.png", make()).kind == kind


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("lines", [1, 3000])
def test_text_in_another_encoding_is_refused_with_the_fix(encoding, lines):
    with pytest.raises(CommandError, match="save it as UTF-8"):
        from_bytes("notes.txt", ("Größe und Maß, 12 kg\r\n" * lines).encode(encoding))


def test_a_conversation_outlives_ctrl_c_and_mistakes(scripted_model, tiny_vision, tmp_path):
    (picture := tmp_path / "my picture.png").write_bytes(PICTURE)
    with serving(scripted_model(tiny_vision)) as api, at_a_terminal("chat", "--url", api.url) as (process, type_in):
        type_in("", "> ")
        say(api, "Once upon", held := threading.Event(), " a time")
        type_in("Tell a story\n", "Once upon")
        process.send_signal(signal.SIGINT)
        type_in("", "Stopped.", "> ")
        held.set()

        say(api, "The end")
        type_in("/fiel x\n", "not a command", "> ")
        type_in(f"/file {picture}\n", "Attached my picture.png (image)", "> ")
        type_in("long " * 600 + "\n", "maximum context length", "> ")
        type_in("Go on\n", "The end", "> ")
        prompt = last_prompt(api)
        assert "Tell a story" in prompt and "Once upon" in prompt and "a time" not in prompt and "long" not in prompt
        assert last_job(api).prompt.media

        type_in("/clear\n", "new conversation", "> ")
        type_in("Again\n", "The end", "> ")
        assert "story" not in last_prompt(api)
        type_in("\x04")
        assert process.wait(30) == 0
