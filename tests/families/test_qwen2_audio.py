import numpy as np
import pytest

from tests.support.clips import audio_part, tone, url_of, wav
from tests.support.http import error_of, serving, user
from tests.support.oracle import TOLERANCE
from tests.support.running import load
from tests.support.scripting import last_job, last_prompt, turn


@pytest.fixture
def api(scripted_family):
    return scripted_family("qwen2_audio")


def test_every_spelling_of_a_clip_gives_the_same_prompt(api):
    part, url = audio_part(tone(2)), url_of(wav(tone(2)))
    data = part["input_audio"]["data"]
    for spelling in (
        part,
        {"type": "input_audio", "input_audio": {"data": data, "format": "mp3"}},
        {"type": "input_audio", "input_audio": {"data": data}},
        {"type": "audio_url", "audio_url": {"url": url}},
        {"type": "audio", "audio_url": url},
        {"type": "audio", "audio_url": {"url": url}},
        {"type": "audio", "audio": url},
    ):
        api.chat(messages=[user([spelling])])
        assert last_job(api).prompt == api.model.engine.jobs[0].prompt
    assert [span.length for span in last_job(api).prompt.media] == [50]


@pytest.mark.parametrize(("seconds", "tokens"), [(30, [750]), (30.01, [750, 2]), (31, [750, 25]), (300, [750] * 10)])
def test_a_long_clip_is_split_into_windows(api, seconds, tokens):
    api.chat(messages=[user([audio_part(tone(seconds))]), turn("assistant", "Yes"), user([audio_part(tone(1))])])
    assert [span.length for span in last_job(api).prompt.media] == [*tokens, 25]
    assert "Audio 2: " in last_prompt(api) and "Audio 3" not in last_prompt(api)


def test_clips_that_are_too_short_or_too_long_are_refused(api):
    assert "60 ms" in error_of(api.post(messages=[user([audio_part(tone(0.06))])]))["message"]
    assert error_of(api.post(messages=[user([audio_part(tone(340))])]))["code"] == "context_length_exceeded"


def test_the_end_of_a_long_clip_is_heard_as_transformers_hears_it(miniature):
    def scores(api, ending):
        clip = audio_part(np.concatenate([tone(30), tone(1.23, ending)]))
        reply = api.chat(messages=[user([clip])], temperature=0, logprobs=True, ignore_eos=True)
        return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]

    ours, theirs = (load(miniature("qwen2_audio"), dtype="float32", engine=name) for name in ("batched", "reference"))
    with serving(ours) as batched, serving(theirs) as reference:
        expected = pytest.approx(scores(reference, 2000), abs=TOLERANCE)
        assert scores(batched, 200) != expected
        assert scores(batched, 2000) == expected
