"""`manymodal models` and `manymodal pull`, and what the commands say when they cannot work."""

import re
import shutil
import signal
import socket
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import httpx
import pytest
from huggingface_hub.errors import RepositoryNotFoundError

from manymodal.config.settings import ModelEntry
from manymodal.loading import hub
from tests.support.http import serving_on_demand


@pytest.fixture
def cache(monkeypatch, tiny_text, tmp_path):
    """The folder that a hub of one model, org/tiny, downloads to."""

    def download(model, allow_patterns, **options):
        if model != "org/tiny":
            response = httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1/"))
            raise RepositoryNotFoundError("no", response=response)
        for file in tiny_text.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, tmp_path)
        return str(tmp_path)

    monkeypatch.setattr(hub, "snapshot_download", download)
    handler = signal.getsignal(signal.SIGINT)
    yield tmp_path
    signal.signal(signal.SIGINT, handler)


def test_models_shows_what_the_key_allows(manymodal, refusal, tiny_text, tiny_vision):
    entries = ModelEntry(model=str(tiny_text), name="a", preload=True), ModelEntry(model=str(tiny_vision), name="b")
    with serving_on_demand(*entries, api_key="user", admin_key="boss") as api:
        _, first, second = manymodal("models", "--url", api.url, "--api-key", "boss").stdout.splitlines()
        assert re.fullmatch(r"a +chat +text +512 +loaded +batched +[\d.]+ .iB \+ [\d.]+ .iB cache", first)
        assert second.split() == ["b", "chat", "text,image", "512", "unloaded", "-", "-"]

        result = manymodal("models", env={"MANYMODAL_PORT": str(api.port), "MANYMODAL_API_KEY": "user"})
        assert result.stdout.splitlines()[1].split()[-3:] == ["loaded", "-", "-"]
        assert "need the admin key" in result.stderr
        assert "--api-key" in refusal("models", "--url", api.url)


@pytest.mark.parametrize("command", ["chat", "models"])
def test_no_daemon_or_a_bad_address_is_one_line(refusal, command):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert f"No daemon answers at http://{address}" in refusal(command, "--url", address)
    assert "not an address" in refusal(command, "--url", "127.0.0.1:port")


def test_pull_fetches_the_weights_and_goes_on_after_a_failure(manymodal, refusal, cache):
    result = manymodal("pull", "org/misspelt", "org/tiny")
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: Cannot pull org/misspelt. .*Check the spelling.*\n", result.stderr)
    assert result.stdout.startswith("org/tiny is ready") and any(cache.glob("*.safetensors"))
    assert "Name a model" in refusal("pull")


@pytest.mark.parametrize(
    ("pattern", "spoil", "reason"),
    [
        ("*.safetensors", Path.unlink, "has no weights"),
        ("*.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-9]), "cut short"),
        ("*.index.json", lambda file: file.write_text('{"weight_map": []}'), "must name a file"),
    ],
)
def test_pull_does_not_call_broken_weights_ready(refusal, cache, tiny_text, pattern, spoil, reason):
    folder = shutil.copytree(tiny_text, cache / "copy")
    for file in folder.glob(pattern):
        spoil(file)
    assert reason in refusal("pull", folder)


def test_help_and_the_commands_that_only_talk_to_a_daemon_import_nothing_slow():
    code = "import sys, manymodal.cli.{}; print(*sys.modules)"
    for modules, slow in [("main", {"torch", "pydantic", "httpx"}), ("chat, manymodal.cli.models", {"torch"})]:
        assert not slow & set(subprocess.check_output([sys.executable, "-c", code.format(modules)], text=True).split())
