import pytest

from tests.support.outside import downloaded


@pytest.fixture(scope="session")
def whisper():
    return downloaded("openai/whisper-tiny")
