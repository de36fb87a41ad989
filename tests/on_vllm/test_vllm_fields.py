"""On the vllm engine, vLLM's extra fields give what they give on ours."""

from importlib.util import find_spec

import pytest

from manymodal.config.settings import ModelEntry
from tests.on_vllm.test_vllm import QUICK
from tests.support.http import error_of, serving_on_demand, user
from tests.support.outside import SMOL_TEXT, downloaded

pytestmark = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed; see make test-vllm")
ASKED = {"messages": [user("What is the capital of France?")], "temperature": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def smol():
    folder = str(downloaded(SMOL_TEXT))
    entries = [ModelEntry(model=folder, name="vllm", preload=True, **QUICK), ModelEntry(model=folder, name="ours")]
    with serving_on_demand(*entries, dtype="float32", max_model_len=512) as api:
        yield api


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 12},
        {"bad_words": ["Paris", "capital of"]},
        {"allowed_token_ids": [2, 504, 3575, 282]},
        {"guided_regex": "[0-9]+", "min_tokens": 4, "logit_bias": {2: 100}},
    ],
    ids=str,
)
def test_token_rules(smol, fields):
    theirs, ours = (smol.chat(**ASKED, **fields, model=name, max_tokens=14)["choices"] for name in ("vllm", "ours"))
    assert theirs == ours != smol.chat(**ASKED, model="ours", max_tokens=14)["choices"]


def test_a_dead_end_is_a_400(smol):
    seven = smol.model.family.tokenizer.encode("7")
    assert error_of(smol.post(**ASKED, allowed_token_ids=seven, bad_words=["77"]))["param"] == "bad_words"


def test_prompt_logprobs(smol):
    theirs, ours = (smol.chat(**ASKED, prompt_logprobs=1, model=name)["prompt_logprobs"] for name in ("vllm", "ours"))
    for one, other in zip(theirs[1:], ours[1:], strict=True):
        assert list(one) == list(other)
        for token, score in one.items():
            assert score == pytest.approx(other[token], abs=0.01)


def test_cache_salt(smol):
    asked = {"messages": [user("the river ran to the sea " * 50)], "max_tokens": 1}
    cached = [smol.chat(**asked, cache_salt=salt)["usage"]["prompt_tokens_details"]["cached_tokens"] for salt in "aba"]
    assert cached[:2] == [0, 0] and cached[2] > 200
