"""Of a check that is repeated over like things, `make test` takes those that differ, and `make test-slow` the rest."""

import pytest

from manymodal.families.registry import FAMILIES


def slow_but_for(quick, values):
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]


_MUCH_LIKE_ANOTHER = {"mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "smolvlm"}
_MUCH_LIKE_ANOTHER |= {"qwen2_5_vl", "qwen3_vl", "deepseek_v3"}
# Each is made of parts that the others have, so it is only held to transformers.
RECOMBINED = ("qwen3_next", "qwen3_vl_moe", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text", "glm4_moe_lite")
_CONFORMING = [name for name in FAMILIES if name not in RECOMBINED]
EACH_FAMILY = slow_but_for(FAMILIES.keys() - _MUCH_LIKE_ANOTHER, _CONFORMING)
