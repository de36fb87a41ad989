import pytest
from typer.testing import CliRunner

from manymodal.cli.main import app


@pytest.fixture
def manymodal():
    """Runs a command in this process. An exception that would be a traceback fails the test."""
    return lambda *words, **options: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, **options)


@pytest.fixture
def refusal(manymodal):
    """Runs a command that must fail with one line, and gives the line."""

    def run(*words, **options):
        result = manymodal(*words, **options)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.output
        return result.stderr

    return run
