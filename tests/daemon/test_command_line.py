"""The daemon as its own process."""

import json
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

SERVE = [sys.executable, "-m", "manymodal", "serve"]
WITHOUT_NATIVE = "import sys; sys.modules['manymodal.backends.cpu._native'] = None; import manymodal.__main__"


@contextmanager
def daemon(command, until="-d '"):
    """Yields the process and all that it printed on the way up."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            printed = ""
            while until not in printed:
                printed += (line := process.stdout.readline())
                assert line, printed
            yield process, printed
        finally:
            process.kill()


def send_the_printed_request(printed):
    words = shlex.split(printed[printed.index("curl ") :])
    return httpx.post(words[1], json=json.loads(words[-1]), trust_env=False, timeout=60)


def test_start_up_prints_a_request_that_works_and_ctrl_c_ends_it_quietly(tiny_text):
    with daemon([*SERVE, f"small={tiny_text}", "--port", "0", "--device", "cpu"]) as (process, printed):
        for expected in ("Loading small", "http://127.0.0.1:", "engine batched", "device cpu", "kernels "):
            assert expected in printed
        assert send_the_printed_request(printed).json()["model"] == "small"
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=30)[0]


def test_it_serves_without_the_native_module_and_beside_a_model_that_fails_to_load(tiny_text, tmp_path):
    flags = [str(tmp_path), str(tiny_text), "--port", "0", "--device", "cpu"]
    with daemon([sys.executable, "-c", WITHOUT_NATIVE, "serve", *flags]) as (_, printed):
        assert "slower plain PyTorch kernels" in printed
        assert "no config.json" in printed
        assert send_the_printed_request(printed).json()["model"] == str(tiny_text)


@pytest.mark.slow
def test_a_model_that_fails_to_load_ends_the_daemon_if_it_is_the_only_one(tmp_path):
    alone = subprocess.run([*SERVE, str(tmp_path), "--port", "0"], capture_output=True, text=True)
    assert (alone.returncode, alone.stderr.count("\n"), "no config.json" in alone.stderr) == (1, 1, True)


def test_a_busy_port_is_one_line(tiny_text):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = str(busy.getsockname()[1])
        result = subprocess.run([*SERVE, str(tiny_text), "--port", port], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: Cannot listen on 127.0.0.1:{port}")
    assert result.stderr.count("\n") == 1


def test_help_does_not_import_torch():
    result = subprocess.run([sys.executable, "-X", "importtime", *SERVE[1:], "--help"], capture_output=True, text=True)
    assert "--max-model-len" in result.stdout
    assert "torch" not in result.stderr


def test_a_model_on_our_own_layers_starts_without_transformers_modelling_code(tiny_text):
    command = [sys.executable, "-X", "importtime", *SERVE[1:], str(tiny_text), "--port", "0", "--device", "cpu"]
    with daemon(command) as (_, printed):
        imported = {line.rpartition("|")[2].strip() for line in printed.splitlines()}
    assert "torch" in imported
    assert not imported & {"transformers.modeling_utils", "torch._dynamo", "triton", "scipy"}
