"""The audio routes, over a miniature Whisper and over an engine that writes what it is told to."""

import asyncio
import json
import socket
import threading

import httpx
import numpy as np
import pytest
import torch
import transformers

import manymodal
from manymodal.backends.choose import choose_backend
from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.sampling import Sampling
from manymodal.core.speech import DecoderInput, Window, WindowOutput, WindowPrompt
from manymodal.dialects.form import read_form
from manymodal.engines.worker import WorkerEngine, deliver
from manymodal.loading.source import LoadedModel, ModelSource
from manymodal.media import audio
from manymodal.media.pauses import cut_at_pauses
from manymodal.weights.store import Weights
from tests.support.clips import tone, wav
from tests.support.http import data_events, error_of, serving, validate
from tests.support.peaks import traced
from tests.support.running import load, wait_until

ROUTE, RATE = "/v1/audio/transcriptions", 16_000


def beeps(seconds):
    """Sound in the first 0.7 s of every second."""
    return tone(seconds) * (np.arange(round(seconds * RATE)) % RATE < 0.7 * RATE)


def family_of(folder):
    return ModelSource(ModelEntry(model=str(folder)), Settings()).load_family()


class Scribe(WorkerEngine):
    """Writes each text of `script` in turn, and the last one ever after. It detects French."""

    name = description = "scripted"
    choices_at_once = 2

    def __init__(self, family):
        self.family, self.gate, self._waiting = family, threading.Event(), []
        self.start("<|0.00|> Hello.<|1.00|><|1.00|> A <b> tag.<|2.00|>")
        super().__init__(family.context_length, 600)

    def start(self, *script):
        self.script, self.jobs = list(script), []
        self.gate.set()

    def prompts(self):
        return [self.family.tokenizer.decode(job.prompt.token_ids)[0] for job in self.jobs]

    def _add(self, job):
        self.jobs.append(job)
        self._waiting.append(job)

    def _reset(self):
        self._waiting.clear()

    _release = _reset

    def _advance(self):
        assert self.gate.wait(30)
        while self._waiting:
            job, text = self._waiting.pop(0), "<|fr|>"
            if not job.prompt.choose_among:
                text = self.script.pop(0) if len(self.script) > 1 else self.script[0]
            ids, reason = self.family.tokenizer.encode(text), "length" if text.endswith("...") else "stop"
            scores = [-2.0 if "mumble" in text else -0.1] * len(ids)
            doubt = 0.8 if "beep" in text else 0.0
            deliver([(job, WindowOutput(None, None, reason, token_ids=ids, logprobs=scores, no_speech_prob=doubt))])
        return False


@pytest.fixture(scope="module")
def miniature_whisper(whisper, tmp_path_factory):
    """It knows only English."""
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 40}
    sizes = {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(d_model=24, init_std=0.2, max_target_positions=32, **sizes)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"):
        (folder / name).symlink_to(whisper / name)
    (folder / "generation_config.json").write_text(json.dumps({"is_multilingual": False}))
    return model, family_of(folder)


@pytest.fixture(scope="module")
def api(whisper, miniature_whisper):
    families = {"whisper": family_of(whisper), "english": miniature_whisper[1]}
    with serving(*(LoadedModel(name, family, Scribe(family)) for name, family in families.items())) as api:
        yield api


@pytest.fixture
def scribe(api):
    api.model.engine.start("<|0.00|> Hello.<|1.00|><|1.00|> A <b> tag.<|1.70|>")
    return api.model.engine


def send(api, data=None, route=ROUTE, **fields):
    file = wav(beeps(2)) if data is None else data
    return api.http.post(route, data={"model": "whisper", **fields}, files={"file": file})


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@torch.inference_mode()
def test_the_logits_are_those_of_transformers(miniature_whisper, kernels):
    stock, family = miniature_whisper
    ours = family.load(Weights.of(family.checkpoint), choose_backend(torch.device("cpu"), torch.float32, kernels), 4)
    clips, ids = [beeps(2), np.random.default_rng(0).normal(0, 0.1, RATE).astype("f4")], [[5, 6, 7, 8], [9, 3, 2, 1]]
    features = transformers.WhisperFeatureExtractor()(clips, sampling_rate=RATE, return_tensors="pt").input_features
    expected = stock(features, decoder_input_ids=torch.tensor(ids)).logits
    first, second = (ours.cross_attention_cache(ours.encode(x)) for x in clips)
    opened = ours.decode([DecoderInput(ids[0][:3], 0, 1, first, None)], [0, 1, 2]).clone()
    joined = ours.decode(
        [DecoderInput(ids[0][3:], 3, 1, first, None), DecoderInput(ids[1], 0, 0, second, None)], range(5)
    )
    torch.testing.assert_close(torch.cat([opened, joined]), expected.flatten(0, 1), atol=1e-4, rtol=0)


def test_a_temperature_too_small_for_a_float_is_greedy(miniature_whisper):
    engine = load(miniature_whisper[1].checkpoint.folder, kernels="plain").engine

    async def written(temperature):
        prompt = WindowPrompt([miniature_whisper[1].control.start], window=Window(beeps(1)), start_index=0)
        return [output.token_ids async for output in engine.generate(prompt, Sampling(4, temperature))]

    assert asyncio.run(written(1e-60)) == asyncio.run(written(0))


def test_the_five_formats(api, scribe):
    reply = send(api).json()
    validate(reply, "CreateTranscriptionResponseJson")
    assert reply == {"text": "Hello. A <b> tag.", "usage": {"type": "duration", "seconds": 2}}
    text, srt, vtt = (send(api, response_format=name).text for name in ("text", "srt", "vtt"))
    assert text == "Hello. A <b> tag.\n"
    assert srt == "1\n00:00:00,000 --> 00:00:01,000\nHello.\n\n2\n00:00:01,000 --> 00:00:01,700\nA <b> tag.\n\n"
    assert vtt == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.000\nHello.\n\n00:00:01.000 --> 00:00:01.700\nA &lt;b&gt; tag.\n\n"
    )
    verbose = send(api, response_format="verbose_json").json()
    assert (verbose["language"], verbose["duration"], len(verbose["segments"])) == ("french", 2, 2)
    translated = send(api, route="/v1/audio/translations", response_format="verbose_json").json()
    assert (translated["language"], scribe.prompts()[-1]) == ("english", "<|startoftranscript|><|fr|><|translate|>")


def test_a_stream_with_logprobs(api, scribe):
    asked = {"model": "whisper", "file": wav(beeps(2)), "stream": True, "include": ["logprobs"]}
    *deltas, done = events = list(api.sdk.audio.transcriptions.create(**asked))
    for event in events:
        validate(event.to_dict(), "CreateTranscriptionResponseStreamEvent")
    assert [event.delta for event in deltas] == ["Hello.", " A <b> tag."]
    assert done.text == "".join(entry.token for entry in done.logprobs).strip() == "Hello. A <b> tag."


def test_language_prompt_and_temperature_reach_every_window(api, scribe):
    scribe.start("<|0.00|> mumble<|30.00|>")
    assert send(api, wav(beeps(65)), language="de-AT", prompt="Ja <|endoftext|>", temperature="0.5").status_code == 200
    assert scribe.prompts() == ["<|startofprev|> Ja <|endoftext|><|startoftranscript|><|de|><|transcribe|>"] * 3
    assert all(scribe.family.control.end not in job.prompt.token_ids for job in scribe.jobs)
    assert {job.sampling.temperature for job in scribe.jobs} == {0.5}


@pytest.mark.parametrize(
    ("seconds", "script", "expected"),
    [
        (4, ["<|0.00|> One.<|2.00|><|2.00|> Tw", "<|0.00|> Two.<|2.00|>"], [("One.", 0), ("Two.", 0)]),
        (4, ["<|0.00|> One.<|2.00|>", "<|0.00|> Two.<|2.00|>"], [("One.", 0), ("Two.", 0)]),
        (4, ["<|0.00|> One.<|2.00|>", "<|0.00|> mumble<|2.00|>"], [("One.", 0)]),
        (8, ["<|0.00|> la la...", "<|0.00|> La.<|8.00|>"], [("La.", 0), ("La.", 0)]),
        (2, ["<|0.00|> mumble<|2.00|>", "<|0.00|> la la...", "<|0.00|> Clear.<|2.00|>"], [("Clear.", 0.4)]),
        (2, ["<|0.00|> Never closed"], [("Never closed", 0)]),
    ],
)
def test_a_window_that_goes_wrong_is_tried_again(api, scribe, seconds, script, expected):
    scribe.start(*script)
    segments = send(api, wav(beeps(seconds)), response_format="verbose_json").json()["segments"]
    assert [(segment["text"].strip(), segment["temperature"]) for segment in segments] == expected
    assert seconds - 2.1 < segments[-1]["end"] <= seconds


@pytest.mark.parametrize("first", ["<|0.00|> Near.<|2.00|><|2.00|>", "<|0.00|> Near.<|2.00|><|2.00|> Fa..."])
def test_a_quiet_speaker_is_heard_when_the_model_says_that_more_follows(api, scribe, first):
    call = wav(np.concatenate([beeps(2), beeps(2) / 20]))
    for second, expected in (("<|0.00|> Far.<|2.00|>", "Near. Far."), ("<|0.00|> mumble<|2.00|>", "Near.")):
        scribe.start(first, second)
        assert send(api, call, temperature="0.1").json()["text"] == expected


@pytest.mark.parametrize("temperature", ["0", "0.1"])
@pytest.mark.parametrize(
    "script",
    [
        ["<|0.00|> la la..."],
        ["<|0.00|> la la...", "<|0.00|> mumble<|2.00|>"],
        ["<|0.00|> beep beep...", "<|0.00|> Thanks for watching.<|2.00|>"],
        ["<|0.00|> beep beep beep<|2.00|>"],
        ["<|0.00|>" + " la" * 90 + "<|2.00|>"],
    ],
    ids=["endless", "unlikely when warmer", "no speech", "a short loop", "more than there is time for"],
)
def test_a_window_that_cannot_be_mended_costs_only_itself(api, scribe, script, temperature):
    scribe.start("<|0.00|> Hello.<|2.00|>", *script)
    clip = np.concatenate([beeps(2), np.zeros(30 * RATE), beeps(2)])
    assert send(api, wav(clip), language="en", temperature=temperature).json()["text"] == "Hello."


def test_a_lost_window_is_named_in_the_reply(api, scribe):
    clip = wav(np.concatenate([beeps(2), np.zeros(30 * RATE), beeps(2)]))
    assert "untranscribed" not in send(api, clip, language="en").json()
    for fields in ({}, {"response_format": "verbose_json"}, {"stream": "true"}):
        scribe.start("<|0.00|> Hello.<|2.00|>", "<|0.00|> la la...")
        reply = send(api, clip, language="en", **fields)
        (lost,) = json.loads(data_events(reply.text)[-2] if "stream" in fields else reply.text)["untranscribed"]
        assert 31 < lost["start"] <= 32 and 33.7 <= lost["end"] <= 34
    scribe.start("<|0.00|> Hello.<|2.00|>", "<|0.00|> la la...")
    headers = send(api, clip, language="en", response_format="srt").headers
    assert headers["x-manymodal-untranscribed"] == "{start:.1f} to {end:.1f} s".format(**lost)


@pytest.mark.parametrize(
    "misled", ["<|0.00|> Zeno, Kubra...", "<|0.00|>" + " Zeno" * 90 + "<|2.00|>", "<|0.00|>", "<|0.00|> beep mumble"]
)
def test_a_window_that_its_prompt_would_cost_is_heard_without_it(api, scribe, misled):
    scribe.start(misled, "<|0.00|> Hello.<|2.00|>")
    assert send(api, language="en", prompt="Zeno", temperature="0.1").json()["text"] == "Hello."
    assert ["Zeno" in prompt for prompt in scribe.prompts()] == [True, False]


def test_a_given_temperature_is_raised_only_to_save_a_window(api, scribe):
    scribe.start("<|0.00|> la la...", "<|0.00|> Clear.<|2.00|>")
    (segment,) = send(api, temperature="0.3", response_format="verbose_json").json()["segments"]
    assert (segment["text"], segment["temperature"]) == (" Clear.", 0.4)


@pytest.mark.parametrize("stream", ["false", "true"])
def test_a_long_prompt_keeps_its_end_and_says_so(api, scribe, stream):
    reply = send(api, language="en", prompt="first " * 100 + "word " * 223 + "last", stream=stream)
    assert reply.headers["x-manymodal-truncated"] == "prompt"
    assert scribe.prompts()[0].startswith(f"<|startofprev|>{' word' * 223} last<|startoftranscript|>")
    assert "x-manymodal-truncated" not in send(api, prompt="word " * 224, stream=stream).headers


@pytest.mark.parametrize(
    "hint",
    [
        {"chunking_strategy": "auto"},
        {"chunking_strategy": "server_vad"},
        {"chunking_strategy": '{"type": "server_vad", "threshold": 0.4}'},
        {"chunking_strategy[type]": "server_vad", "chunking_strategy[silence_duration_ms]": "300"},
        {"timestamp_granularities[]": "segment"},
    ],
)
def test_hints_are_accepted(api, scribe, hint):
    assert send(api, **hint).json()["text"] == "Hello. A <b> tag."


def test_keywords_join_the_prompt_and_languages_narrow_the_detection(api, scribe):
    hints = {"keywords": ["Zeno", "Kubra"], "languages": ["fr", "de-AT"], "chunking_strategy": {"type": "server_vad"}}
    api.sdk.audio.transcriptions.create(model="whisper", file=wav(beeps(2)), prompt="Bonjour.", **hints)
    assert scribe.family.tokenizer.decode(scribe.jobs[0].prompt.choose_among)[0] == "<|de|><|fr|>"
    assert scribe.prompts()[1].startswith("<|startofprev|> Zeno, Kubra. Bonjour.<|startoftranscript|><|fr|>")


@pytest.mark.parametrize("seconds", [0.001, 29.9, 30, 30.01, 33, 60, 100])
def test_cuts_fall_in_pauses_and_lose_nothing(seconds):
    clip = beeps(seconds)
    runs = list(cut_at_pauses(np.array_split(clip, 7), RATE, 30 * RATE))
    assert np.array_equal(np.concatenate(runs), clip)
    assert all(min(3 * RATE, len(clip)) <= len(run) <= 30 * RATE for run in runs)
    assert not any(run[-800:].any() for run in runs[:-1])


def test_silence_of_any_length_is_no_text_up_to_the_limit(api, scribe, monkeypatch):
    long = wav(np.zeros(4000 * (audio.MAX_SECONDS + 1), np.int16), 4000, format="FLAC")
    for data, seconds in ((wav(np.zeros(1)), 1), (long, audio.MAX_SECONDS + 1)):
        assert send(api, data).json() == {"text": "", "usage": {"type": "duration", "seconds": seconds}}
    assert not scribe.jobs
    monkeypatch.setattr(audio, "MAX_RECORDING_SECONDS", 60)
    assert "longer than 60 s" in error_of(send(api, long))["message"]


def test_an_english_only_model(api):
    assert send(api, model="english", language="en").status_code == 200
    assert set(api.catalog.find("english").model.engine.prompts()) == {"<|startoftranscript|>"}
    assert "only English" in error_of(send(api, model="english", language="fr"))["message"]
    assert "These can: whisper." in error_of(send(api, route="/v1/audio/translations", model="english"))["message"]
    timed = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    assert "alignment_heads" in error_of(send(api, model="english", **timed))["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"data": b""}, "file"),
        ({"data": b"not audio"}, "file"),
        ({"data": wav(beeps(2))[:9000]}, "file"),
        ({"language": "klingon"}, "language"),
        ({"language": ["en", "fr"]}, "language"),
        ({"temperature": "1.5"}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ({"stream": "true", "response_format": "srt"}, "stream"),
        ({"chunking_strategy[type]": "by_speaker"}, "chunking_strategy"),
        ({"languages[]": ["en", "klingon"]}, "languages"),
        ({"keywords[]": ["fox" * 20_000] * 2}, "keywords"),
        ({"known_speaker_names[]": "Ada"}, "known_speaker_names"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_field(api, fields, param):
    assert error_of(send(api, **fields))["param"] == param


def test_bodies_that_are_no_whole_form(api):
    assert "multipart/form-data" in error_of(api.http.post(ROUTE, json={"model": "whisper"}))["message"]
    assert error_of(api.http.post(ROUTE, files={"model": (None, "whisper")}))["param"] == "file"
    whole = httpx.Request("POST", api.url, files={"file": wav(beeps(1))})
    cut = api.http.post(ROUTE, content=whole.read()[:-20], headers={"content-type": whole.headers["content-type"]})
    assert "cut short" in error_of(cut)["message"]


def test_a_form_costs_one_copy_of_its_file():
    def form(content):
        return b'--b\r\ncontent-disposition: form-data; name="file"\r\n\r\n' + content + b"\r\n--b--\r\n"

    raw = form(content := bytes(4 << 20))
    with traced() as peak:
        assert read_form(raw, "multipart/form-data; boundary=b") == {"file": [content]}
    assert peak() < 1.1 * len(raw)
    with pytest.raises(manymodal.InvalidRequest, match="256 fields"):
        read_form(form(b"\r\n--b-x" * 1000), "multipart/form-data; boundary=b")


def test_a_client_that_leaves_stops_the_work(api, scribe):
    scribe.gate.clear()
    form = httpx.Request("POST", api.url, data={"model": "whisper", "language": "en"}, files={"file": wav(beeps(100))})
    head = "".join(f"{name}: {value}\r\n" for name, value in form.headers.items())
    with socket.create_connection(("127.0.0.1", api.port)) as connection:
        connection.sendall(f"POST {ROUTE} HTTP/1.1\r\n{head}\r\n".encode() + form.read())
        wait_until(lambda: scribe.jobs)
    wait_until(lambda: api.in_flight == 0 and all(job.abandoned for job in scribe.jobs))
    scribe.gate.set()
    assert len(scribe.jobs) <= scribe.choices_at_once


def test_the_library_and_the_metrics(api, scribe):
    model = manymodal.Model(api.model)
    assert model.transcribe(wav(beeps(2)), language="en")["text"] == "Hello. A <b> tag."
    with pytest.raises(manymodal.InvalidRequest, match="is a speech model"):
        model.chat("Hello")

    def heard():
        lines = api.http.get("/metrics").text.splitlines()
        return next(float(x.split()[1]) for x in lines if x.startswith('manymodal_audio_seconds_total{model="whisper'))

    before = heard()
    send(api)
    wait_until(lambda: heard() == pytest.approx(before + 2))
