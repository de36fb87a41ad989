"""Every kind of model, loaded onto the GPU as a user's is."""

import numpy as np
import pytest
import torch

import manymodal
from manymodal import Model
from manymodal.core.request import RawPrompt
from manymodal.loading import chat
from tests.support import miniatures, multimodal
from tests.support.adopted import ADOPTED
from tests.support.cases import ALL, assert_cases_pass, suite_of
from tests.support.clips import wav
from tests.support.encoders import saved_model
from tests.support.http import content, deltas, serving, user
from tests.support.oracle import Oracle, assert_matches
from tests.support.outside import downloaded
from tests.support.pictures import drawing, image_part
from tests.support.running import alone, greedy, load, together, tokens_and_scores
from tests.support.voice import speak

pytestmark = pytest.mark.usefixtures("unchecked", "unmeasured")
LONGEST_CASE = 500  # tokens. Each longer one takes the interpreter half a minute
PROMPTS = [list(range(20, 90)), [11, 12, 13]]
# Each of the others has the decoder of one of these, and the encoder of another.
DISTINCT = [name for name in ALL if name not in ("deepseek-v2-lite", "deepseek-vl2-small", "deepseek-vl2-tiny")]


def assert_answers_as_transformers(model, folder):
    oracle, jobs = Oracle(folder), [greedy(model, RawPrompt(prompt), max_tokens=4) for prompt in PROMPTS]
    for job, outputs, prompt in zip(jobs, together(model, jobs), PROMPTS, strict=True):
        assert_matches(job, outputs, oracle.continued(prompt, 4))


@pytest.mark.parametrize("name", DISTINCT)
def test_a_reference_checkpoint_gives_its_expected_tokens(on_gpu, name):
    folder, suite = suite_of(name)
    model = on_gpu(folder, max_num_seqs=8, max_model_len=2048)
    assert "kernels cuda in graphs" in model.engine.description
    suite["cases"] = [case for case in suite["cases"] if case["prompt_tokens"] <= LONGEST_CASE]
    assert_cases_pass(manymodal.Model(model), suite)


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_layers_with_windows(on_gpu, miniature, enforce_eager):
    model = on_gpu(folder := miniature("gemma3_text"), enforce_eager=enforce_eager)
    assert ("in graphs" in model.engine.description) != enforce_eager
    assert_answers_as_transformers(model, folder)


@pytest.mark.parametrize("name", ["sinks", "Mamba-2", "shared caches", "latent attention", "LongRoPE, recomputed"])
def test_transformers_layers(on_gpu, tmp_path, name):
    model = on_gpu(folder := miniatures.adopted(tmp_path, *ADOPTED[name]), model_impl="transformers")
    assert "layers from transformers" in model.engine.description
    assert_answers_as_transformers(model, folder)


def test_a_picture_whose_tokens_see_each_other_on_transformers_layers(on_gpu, tmp_path):
    folder, turns = multimodal.make("gemma4", tmp_path), [[drawing("red", size=(120, 70)), "What is it?"]]
    model = on_gpu(folder)
    assert "kernels cuda, layers from transformers" in model.engine.description
    job = greedy(model, multimodal.chat_of(turns), max_tokens=2)
    assert_matches(job, alone(model, job), multimodal.WholePromptOracle(folder).generate(turns, 2))


def test_layers_spread_over_two_gpus(on_gpu, emulated, miniature, monkeypatch):
    emulated.count = 2
    monkeypatch.setattr(chat, "place_layers", lambda rest, layers, room: (0, [0, 1]))
    for kind in ("deepseek_v2", "gemma3_text"):
        spread, whole = on_gpu(miniature(kind)), load(miniature(kind), dtype="float32")
        tokens, scores = tokens_and_scores(alone(whole, job := greedy(whole, RawPrompt(PROMPTS[0]), max_tokens=3)))
        assert tokens_and_scores(alone(spread, job)) == (tokens, pytest.approx(scores, abs=1e-3))
    assert torch.cuda.memory_reserved(1)


def test_bitsandbytes_runs_beside_the_kernels(on_gpu, miniature):
    folder = miniature("deepseek_v2")
    ours, plain = (on_gpu(folder, quantization="bnb-4bit", kernels=kernels) for kernels in ("cuda", "plain"))
    assert "kernels cuda with bnb-4bit," in ours.engine.description
    tokens, scores = tokens_and_scores(alone(plain, job := greedy(plain, RawPrompt(PROMPTS[1]), max_tokens=3)))
    assert tokens_and_scores(alone(ours, job)) == (tokens, pytest.approx(scores, abs=1e-3))


def test_a_client_gets_what_the_cpu_gives(on_gpu, tiny_vision):
    """Penalties, a grammar, logprobs and a picture, in one stream."""
    asked = {"messages": [user([image_part(drawing("red"), detail="low"), "What is it?"])], "seed": 3, "max_tokens": 6}
    asked |= {"frequency_penalty": 1, "repetition_penalty": 1.3, "top_p": 0.9, "guided_regex": "[a-m ]+"}
    with serving(on_gpu(tiny_vision), load(tiny_vision, "cpu", dtype="float32")) as api:
        assert "".join(deltas(api.stream(**asked, logprobs=True))) == content(api.chat(**asked, model="cpu"))


def test_embeddings(on_gpu):
    folder, texts = downloaded("sentence-transformers/all-MiniLM-L6-v2"), ["Hello", "A river ran to the sea. " * 3]
    with serving(model := on_gpu(folder), load(folder, "cpu")) as api:
        ours, expected = (api.sdk.embeddings.create(model=name, input=texts).data for name in ("tiny", "cpu"))
    assert "kernels cuda" in model.engine.description
    np.testing.assert_allclose([x.embedding for x in ours], [x.embedding for x in expected], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("bert", {}), ("modernbert", {}), ("qwen3", {}), ("gemma3_text", {"use_bidirectional_attention": True})],
)
def test_rerankers(on_gpu, unchecked, tmp_path, model_type, config):
    folder = saved_model(tmp_path, model_type, "AutoModelForSequenceClassification", num_labels=1, **config)
    served = on_gpu(folder), load(folder)
    ours, expected = (Model(model).score("What?", ["Hello", "A river ran to the sea."]) for model in served)
    assert "kernels cuda" in served[0].engine.description
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


def test_whisper(on_gpu):
    folder, asked = downloaded("openai/whisper-tiny"), {"language": "en", "response_format": "verbose_json"}
    clip = wav(speak(["Good morning."])[0])
    with serving(model := on_gpu(folder, max_num_seqs=1), load(folder, "cpu")) as api:
        transcribe = api.sdk.audio.transcriptions.create
        ours, expected = (transcribe(model=name, file=clip, **asked) for name in ("tiny", "cpu"))
    assert "kernels cuda" in model.engine.description
    assert (ours.text, len(ours.segments)) == (expected.text, 1)
    assert ours.segments[0].avg_logprob == pytest.approx(expected.segments[0].avg_logprob, abs=1e-3)
