"""min_tokens, allowed_token_ids and bad_words hold, bit for bit, under speculation and running ahead."""

import pytest

from manymodal.core.options import Options
from manymodal.core.request import RawPrompt, Request
from tests.engine.test_run_ahead import running_ahead
from tests.support.miniatures import END_IDS
from tests.support.running import alone, load, together


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_drafts_that_cross_a_rule_change_nothing(tiny_text, is_asynchronous):
    plodding, (hurried, _) = load(tiny_text, speculation=False), running_ahead(tiny_text)
    runner, drafts = hurried.engine.runner, []
    runner.model.backend.is_asynchronous, run = is_asynchronous, runner.run
    runner.run = lambda chunks, samplers: drafts.extend(c.draft for c in chunks) or run(chunks, samplers)
    seven, eight = plodding.family.tokenizer.encode("78")

    def job(**options):  # sevens, which are easily guessed, until the end token is let through
        bias = {END_IDS[0]: 100, seven: 60, eight: 30}
        request = Request(RawPrompt([seven] * 30), Options(40, temperature=0, logit_bias=bias, **options))
        prompt = plodding.family.build_inputs(request)
        return prompt, plodding.family.build_generate_kwargs(request, prompt)

    cases = [(job(min_tokens=count), [seven] * count + END_IDS[:1]) for count in range(9, 15)]
    cases.append((job(min_tokens=20, bad_words=("7" * 9,)), ([seven] * 8 + [eight]) * 2 + [seven] * 2 + END_IDS[:1]))
    cases.append((job(allowed_token_ids=frozenset([eight, 9])), [eight] * 40))
    for asked, expected in cases:
        for model in (plodding, hurried):
            assert [output.token_id for output in alone(model, asked)] == expected
    assert any(drafts)
    crowd = together(hurried, [asked for asked, _ in cases])
    assert [[output.token_id for output in outputs] for outputs in crowd] == [expected for _, expected in cases]
