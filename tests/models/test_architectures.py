"""The architectures that people serve, through a real server, against transformers."""

import re
import subprocess
import sys
import threading

import pytest

from tests.daemon.test_command_line import SERVE, daemon
from tests.support.outside import shared

TEXT_WITH_NO_RECURRENT_LAYERS = """
    llama llama4_text mistral mistral_no_window ministral3 mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma2 gemma3_text
    gemma4_text gemma4_text_moe phi3 granite olmo2 olmo3 smollm3 glm4 glm4_moe deepseek_v2 deepseek_v3 gpt_oss cohere2
    starcoder2 gpt2 nemotron
"""


@pytest.mark.slow
def test_every_text_architecture_matches_on_the_batched_engine(tmp_path):
    def run(command, *options):
        names = TEXT_WITH_NO_RECURRENT_LAYERS.split()
        words = [sys.executable, shared("architectures.py"), command, tmp_path, *names, *options]
        result = subprocess.run(words, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    run("make", "--seed", "7")
    command = [*SERVE, "--config", str(tmp_path / "models.yaml"), "--port", "0", "--log-format", "json"]
    with daemon(command, until="is serving at") as (process, printed):
        threading.Thread(target=process.stdout.read, daemon=True).start()  # or its log would fill the pipe
        run("check", "--url", re.search(r"http://[\d.:]+", printed)[0])
