"""The published layouts, against outputs from an independent implementation."""

import subprocess
import sys

import pytest

from tests.support.http import serving
from tests.support.outside import shared
from tests.support.running import load


@pytest.mark.parametrize("engine", ["batched", "reference"])
@pytest.mark.parametrize("name", ["qwen2.5", "qwen3"])
def test_every_case_passes_when_sent_together(name, engine):
    folder = shared(f"checkpoints/{name}")
    with serving(load(folder, name, dtype="float32", engine=engine)) as api:
        command = [shared("checkpoints/check.py"), "--url", f"{api.url}/v1", "--model", name, "--together"]
        result = subprocess.run([sys.executable, *command, folder / "cases.json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
