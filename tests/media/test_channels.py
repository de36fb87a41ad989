"""No channel or track of a recording cancels or hides another."""

import numpy as np
import pytest

from manymodal.core.errors import InvalidRequest
from manymodal.media.audio import decode_audio
from tests.support.clips import tone, wav
from tests.support.recordings import hissing_tone, recorded

RATE = 16_000
VOICE = np.random.default_rng(0).normal(0, 0.1, 6 * RATE).astype(np.float32)


def heard(*channels):
    return decode_audio(wav(np.stack(channels, axis=1), subtype="FLOAT"), "here", RATE)


@pytest.mark.parametrize(
    "gains", [(1, -1), (1, -0.8), (-0.5, 1), (0, 1, -1), (1, 1, -2), (1, -1, 0, 0, 1, -1), (1, 1, 0, 0, -1, -1)]
)
def test_channels_out_of_phase_are_heard_as_if_in_phase(gains):
    expected = VOICE * np.abs(gains).mean() * np.sign(next(filter(None, gains)))
    np.testing.assert_allclose(heard(*(VOICE * gain for gain in gains)), expected, atol=1e-5)


def test_a_part_that_is_out_of_phase_is_heard():
    polarity = np.repeat(np.float32([1, -1, 1]), 2 * RATE)
    levels = heard(VOICE, VOICE * polarity).reshape(-1, RATE // 2).std(axis=1)
    assert levels.min() > 0.8 * VOICE.std()


def test_a_voice_out_of_phase_is_heard_beside_a_louder_hum_in_phase():
    hum, voice = tone(3, 50), tone(3, 700) / 5
    strengths = np.abs(np.fft.rfft(heard(hum + voice, hum - voice)[RATE : 2 * RATE])) * 2 / RATE
    assert strengths[[50, 700]] == pytest.approx([0.5, 0.1], rel=0.02)


@pytest.mark.parametrize("right", [VOICE, VOICE / 2, VOICE * 0, VOICE[::-1]], ids=["same", "panned", "silent", "other"])
def test_ordinary_stereo_is_exactly_the_mean(right):
    assert np.array_equal(heard(VOICE, right), (VOICE + right) / 2)


@pytest.mark.parametrize("gains", [(0, 1), (1, 0), (1, 0.5), (0, 1, 1)])
def test_silent_tracks_and_copies_are_passed_over(gains):
    data = recorded("matroska", "flac", *(hissing_tone(1) * gain for gain in gains))
    assert decode_audio(data, "here", RATE).std() == pytest.approx(0.5 / 2**0.5, rel=0.02)


def test_tracks_that_differ_are_refused():
    with pytest.raises(InvalidRequest, match="2 audio tracks that differ"):
        decode_audio(recorded("mp4", "aac", hissing_tone(1), hissing_tone(1, 900)), "here", RATE)
