"""What a shell, a supervisor and the system's limits do to the daemon's process."""

import signal
import socket
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.daemon.faulty_server import ENDLESS_SEED, faulty_server
from tests.support.http import COMPLETIONS, data_events


def client(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False, verify=False)


def test_it_outlasts_more_sockets_than_it_has_files_and_drains_at_sighup(tiny_text, tmp_path):
    log = tmp_path / "log"
    with (
        faulty_server(log, tiny_text, first="ulimit -Sn 64 && ulimit -Hn 200") as (process, port),
        client(port) as http,
        ExitStack() as crowd,
    ):
        assert psutil.Process(process.pid).rlimit(psutil.RLIMIT_NOFILE) == (200, 200)
        for _ in range(300):
            crowd.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert http.get("/health").status_code == 200
        long = {"prompt": "Once", "max_tokens": 400, "n": 8, "ignore_eos": True, "stream": True}
        with http.stream("POST", COMPLETIONS, json=long) as reply:
            process.send_signal(signal.SIGHUP)
            assert data_events(reply.read().decode())[-1] == "[DONE]"
        assert process.wait(60) == 0
    for line in ("capped at 150", "The cap of 150 connections has been reached", "Shutting down at SIGHUP"):
        assert line in log.read_text()


@pytest.mark.slow
def test_under_nohup_only_a_stall_ends_it(tiny_text, tmp_path):
    log, flags = tmp_path / "log", ["--exit-on-stall", "--stall-timeout", "2"]
    with faulty_server(log, tiny_text, *flags, first="trap '' HUP") as (process, port), client(port) as http:
        process.send_signal(signal.SIGHUP)
        assert http.post(COMPLETIONS, json={"prompt": "Once", "max_tokens": 2}).status_code == 200
        stuck = http.post(COMPLETIONS, json={"prompt": "Once", "seed": ENDLESS_SEED})
        assert "--stall-timeout" in stuck.json()["error"]["message"]
        assert process.wait(60) == 1
    assert "(--exit-on-stall)" in log.read_text()
    assert "SIGHUP" not in log.read_text() and "Timeout (" not in log.read_text()
