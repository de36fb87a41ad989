"""A cached prefix may end inside a span whose tokens see each other, so that only its last rows are run again."""

import pytest

from tests.support import multimodal
from tests.support.multimodal import WholePromptOracle, chat_of
from tests.support.oracle import assert_matches
from tests.support.pictures import drawing
from tests.support.running import alone, greedy, load


@pytest.mark.parametrize("model_type", ["gemma3", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_another_question_starts_in_the_pictures_last_block_and_is_answered_rightly(tmp_path, model_type):
    model, picture = load(folder := multimodal.make(model_type, tmp_path), engine="batched"), drawing("red")
    (span,) = greedy(model, chat_of([["7", picture]]))[0].media
    opening = "7" * (1 + (8 - span.end) % 16)  # so that the picture ends in the middle of a block
    first, second = ([[opening, picture, question]] for question in ("What is it?", "Name its colour."))
    alone(model, greedy(model, chat_of(first), 1))
    outputs = alone(model, job := greedy(model, chat_of(second), 4))
    (span,) = job[0].media
    assert span.bidirectional and span.start < outputs[0].cached_tokens == span.end - 8
    assert_matches(job, outputs, WholePromptOracle(folder).generate(second, 4))
