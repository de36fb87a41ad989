"""What the tests need from outside the repository. Its absence skips a test, except in CI."""

import os
from pathlib import Path

import pytest

from manymodal.core.errors import LoadError
from manymodal.loading.hub import Origin

SHARED = Path(__file__).resolve().parents[3] / "shared"

SMOL_TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_TEXT_LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"


def unavailable(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def shared(name):
    path = SHARED / name
    if not path.exists():
        unavailable(f"{name} is not in a folder named shared beside the repository")
    return path


def downloaded(model):
    try:
        checkpoint = Origin(model).locate()
        Origin(model).fetch_weights(checkpoint)
    except LoadError as error:
        unavailable(f"{model} cannot be downloaded: {error}")
    return checkpoint.folder
