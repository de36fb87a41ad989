"""Windowed layers, end to end."""

import pytest

from manymodal.core.request import RawPrompt
from tests.support.oracle import Oracle, assert_matches
from tests.support.running import alone, greedy, is_idle, load

PROMPT = [10 + index * index % 401 for index in range(480)]
TOKEN_BYTES = 2 * 2 * 12 * 4  # in one layer


@pytest.mark.parametrize("path", [{}, {"model_impl": "transformers"}], ids=str)
def test_a_whole_context_runs_in_a_cache_of_a_few_windows(miniature, path):
    folder = miniature("windowed")
    model = load(folder, max_model_len=512, kv_cache_memory_bytes=2 * 64 * TOKEN_BYTES, **path)
    assert "64 tokens in layers that see 8" in model.engine.description
    for prompt, cached in [(PROMPT, 0), ([*PROMPT, 11, 12], 480)]:
        job = greedy(model, RawPrompt(prompt), 8)
        assert_matches(job, outputs := alone(model, job), Oracle(folder).continued(prompt, 8))
        assert outputs[0].cached_tokens == cached
    assert is_idle(model.engine)


def test_a_window_that_the_context_never_outgrows_is_no_window(miniature):
    assert "layers that see" not in load(miniature("windowed"), max_model_len=8).engine.description


def test_a_context_that_is_cut_to_fit_leaves_room_for_other_sequences_windows(miniature):
    folder, size = miniature("gemma3_text"), 400 * TOKEN_BYTES
    single, among_others = (load(folder, kv_cache_memory_bytes=size, max_num_seqs=count).engine for count in (1, 8))
    (window,) = filter(None, single.scheduler.cache.pools)
    assert among_others.context_length < single.context_length
    assert among_others.scheduler.cache.pools[window].size > single.scheduler.cache.pools[window].size
