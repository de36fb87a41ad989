import pytest

from tests.support import tools
from tests.support.http import serving


@pytest.fixture(scope="session")
def tiny_thinker(tmp_path_factory):
    return tools.thinker(tmp_path_factory.mktemp("thinker"))


@pytest.fixture
def thinking(scripted_model, tiny_thinker):
    with serving(scripted_model(tiny_thinker)) as api:
        yield api
