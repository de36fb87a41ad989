"""whisper-tiny on synthesised speech, through the openai SDK."""

import difflib
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.clips import compressed, tone, wav
from tests.support.http import serving_on_demand, validate
from tests.support.voice import RATE, speak

SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Every morning the baker opens his shop before the sun comes up.",
    "Nobody knew why the lights in the tower had gone out.",
    "The children built a castle of sand near the water.",
    "Please remember to close the windows when you leave the house.",
    "The doctor told him to rest and drink plenty of water.",
    "The last sentence is about a purple elephant.",
]


@pytest.fixture(scope="module")
def spoken():
    return speak(SENTENCES)


@pytest.fixture(scope="module")
def api(whisper):
    with serving_on_demand(f"whisper={whisper}") as api:
        yield api


def words(text):
    return re.findall(r"[a-z]+", text.lower())


def quiet(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def test_each_container_is_heard_whatever_its_name_even_in_one_batch(api, spoken):
    files = [
        wav(spoken[0]),
        compressed(spoken[1], RATE, "mp3", "libmp3lame"),
        compressed(spoken[2], RATE, "ipod", "aac"),
        compressed(spoken[3], RATE, "webm", "libopus"),
    ]
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda data: api.sdk.audio.transcriptions.create(model="whisper", file=("a", data)), files)
    assert [words(reply.text) for reply in replies] == [words(sentence) for sentence in SENTENCES[:4]]


@pytest.mark.slow
def test_ninety_seconds_are_heard_to_the_last_sentence(api, spoken):
    order = [*range(6)] * 4 + [6]
    clip = np.concatenate([part for index in order for part in (spoken[index], quiet(0.6))])
    assert len(clip) >= 90 * RATE
    reply = api.sdk.audio.transcriptions.create(model="whisper", file=wav(clip), response_format="verbose_json")
    validate(reply.to_dict(), "CreateTranscriptionResponseVerboseJson")
    said, heard = words(" ".join(SENTENCES[index] for index in order)), words(reply.text)
    assert heard[-8:] == said[-8:]
    assert difflib.SequenceMatcher(None, said, heard, autojunk=False).ratio() > 0.98
    assert (reply.language, reply.duration) == ("english", round(len(clip) / RATE, 3))
    times = [time for segment in reply.segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and reply.duration - 2 < times[-1] <= reply.duration


@pytest.mark.slow
def test_words_are_timed_where_they_are_spoken_and_hiss_adds_none(api, spoken):
    clip = np.concatenate([quiet(40), spoken[0], quiet(1), spoken[3], quiet(40)])
    clip += np.random.default_rng(0).normal(0, 0.003, len(clip))
    reply = api.sdk.audio.transcriptions.create(
        model="whisper", file=wav(clip), response_format="verbose_json", timestamp_granularities=["word"]
    )
    assert words(" ".join(word.word for word in reply.words)) == words(reply.text) == words(SENTENCES[0] + SENTENCES[3])
    assert all(a.start <= a.end <= b.start for a, b in itertools.pairwise(reply.words))
    assert reply.words[0].start == pytest.approx(40, abs=0.5)
    assert reply.words[10].start == pytest.approx(41.2 + len(spoken[0]) / RATE, abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 0.1])
def test_beeps_after_speech_out_of_phase_cost_nothing_and_add_nothing(api, spoken, temperature):
    beeps = 0.6 * tone(5, 1000) * (np.arange(5 * RATE) % (RATE // 2) < 0.2 * RATE)
    clip = np.concatenate([spoken[0], quiet(28), beeps])
    file = wav(np.stack([clip, -clip], axis=1))
    reply = api.sdk.audio.transcriptions.create(model="whisper", file=file, temperature=temperature)
    assert words(reply.text) == words(SENTENCES[0])


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of OpenAI's own route
def test_a_translation_with_a_prompt(api, spoken):
    text = api.sdk.audio.translations.create(
        model="whisper", file=wav(spoken[5]), prompt="At the clinic.", response_format="text"
    )
    assert words(text) == words(SENTENCES[5])
