"""Of a check that is repeated over like things, `make test` takes those that differ, and `make test-slow` the rest."""

import pytest

from manymodal.families.registry import FAMILIES


def slow_but_for(quick, values):
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]


_MUCH_LIKE_ANOTHER = ("mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "smolvlm")
EACH_FAMILY = slow_but_for(FAMILIES.keys() - set(_MUCH_LIKE_ANOTHER), FAMILIES)
