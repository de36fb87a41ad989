from functools import cache

import pytest

from tests.support.syntaxes import DIALECTS, family_of, write_checkpoint


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    def write(template, specials=("<|constrain|>",)):
        return write_checkpoint(tmp_path_factory.mktemp("syntax"), template, specials)

    return cache(write)


@pytest.fixture(scope="session")
def speaking(folder_of):
    """Gives the family of a template, or of one of our dialects by its name."""
    return cache(
        lambda given, *more: family_of(folder_of(DIALECTS[given].template if given in DIALECTS else given, *more))
    )
