"""The architectures that people serve, through a real server, against transformers."""

import re
import runpy
import subprocess
import sys
import threading
from importlib.util import find_spec

import pytest

from tests.daemon.test_command_line import SERVE, daemon
from tests.support.outside import shared


@pytest.mark.slow
def test_every_architecture_matches_on_the_batched_engine(tmp_path):
    known = runpy.run_path(str(shared("architectures.py")))["ARCHITECTURES"]
    names = [name for name in known if name != "mistral3" or find_spec("torchvision")]  # which its oracle needs

    def run(command, *options):
        words = [sys.executable, shared("architectures.py"), command, tmp_path, *names, *options]
        result = subprocess.run(words, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    run("make", "--seed", "7")
    command = [*SERVE, "--config", str(tmp_path / "models.yaml"), "--port", "0", "--log-format", "json"]
    with daemon(command, until="is serving at") as (process, printed):
        threading.Thread(target=process.stdout.read, daemon=True).start()  # or its log would fill the pipe
        run("check", "--url", re.search(r"http://[\d.:]+", printed)[0])
