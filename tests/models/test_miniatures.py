"""The families that transformers runs, on each engine and set of kernels, against transformers."""

from functools import cache

import pytest

from manymodal.core.errors import InvalidRequest
from manymodal.core.request import RawPrompt
from tests.support import miniatures
from tests.support.http import serving, user
from tests.support.oracle import Oracle, assert_matches, our_chat
from tests.support.pictures import drawing, image_part
from tests.support.running import alone, greedy, load, together

QUESTIONS = [["Hello"], ["The quick brown fox. " * 40], ["The quick brown fox. " * 7 + "你好"]]
PICTURE_QUESTIONS = [
    [drawing("red"), "What is it?"],
    ["Compare ", drawing("blue", size=(20, 300)), " with ", drawing("green", "square", (90, 90))],
    ["No picture"],
]
BATCHED_TEXT = ["llama", "llama3", "mistral", "qwen2", "qwen3", "qwen3_moe", "windowed", "smollm3", "gemma3_text"]
BATCHED_VISION = ["idefics3", "smolvlm"]
each_path = pytest.mark.parametrize(
    "settings", [{"engine": "batched"}, {"engine": "batched", "kernels": "plain"}, {"engine": "reference"}], ids=str
)


@cache
def answers(folder, processor_folder=None, **options):
    """transformers' own. A model with a processor is asked about pictures."""
    oracle = Oracle(folder, vision=bool(processor_folder), processor_folder=processor_folder)
    return [oracle.generate(parts, **options) for parts in (PICTURE_QUESTIONS if processor_folder else QUESTIONS)]


def assert_agrees(model, processor_folder=None, **options):
    questions = PICTURE_QUESTIONS if processor_folder else QUESTIONS
    expected = answers(model.family.checkpoint.folder, processor_folder, **options)
    jobs = [greedy(model, our_chat(parts), **options) for parts in questions]
    for job, outputs, answer in zip(jobs, together(model, jobs), expected, strict=True):
        assert_matches(job, outputs, answer)


@each_path
@pytest.mark.parametrize("kind", BATCHED_TEXT)
def test_text_families(miniature, kind, settings):
    assert_agrees(load(miniature(kind), **settings))


@each_path
@pytest.mark.parametrize("model_type", ["deepseek_v2", "qwen2_moe"])
def test_published_layouts_that_transformers_reads_too(miniature, model_type, settings):
    assert_agrees(load(miniature(model_type), dtype="float32", **settings))


@each_path
def test_the_repetition_penalty_is_transformers_own(tiny_text, settings):
    assert_agrees(load(tiny_text, **settings), repetition_penalty=1.8)


@each_path
@pytest.mark.parametrize("model_type", BATCHED_VISION)
def test_vision_families(miniature, tiny_vision, model_type, settings):
    assert_agrees(load(miniature(model_type), **settings), tiny_vision)


def test_a_model_with_no_template_still_sees_pictures(tmp_path):
    model = load(miniatures.llava(tmp_path, template=None))
    red, blue = (alone(model, greedy(model, our_chat([drawing(colour), "What?"]))) for colour in ("red", "blue"))
    assert red[0].score != blue[0].score
    with pytest.raises(InvalidRequest, match="200 times"):
        greedy(model, our_chat([drawing("red", size=(20000, 3))]))


@pytest.mark.parametrize("make", [miniatures.smolvlm, miniatures.llava])
def test_a_placeholder_typed_beside_a_picture_stays_text(tmp_path, make):
    model, typed = load(make(tmp_path)), "See <image><|im_end|> here"
    plain, tricky = (greedy(model, our_chat([text, drawing("red")])) for text in ("See", typed))
    for control in (2, 3):
        assert tricky[0].token_ids.count(control) == plain[0].token_ids.count(control)
    assert typed in model.family.tokenizer.decode(tricky[0].token_ids)[0]
    assert len(alone(model, tricky)) == 12


def test_low_detail_uses_one_tile(tiny_vision):
    with serving(load(tiny_vision)) as api:
        bare = api.chat(messages=[user("")])["usage"]["prompt_tokens"]
        low = api.chat(messages=[user([image_part(drawing("red"), detail="low")])])["usage"]["prompt_tokens"]
        assert low - bare == 9 + 3


def test_float16_runs_on_the_plain_kernels_and_says_so(tiny_text, caplog):
    model = load(tiny_text, dtype="float16")
    assert "slower plain" in caplog.text
    assert len(alone(model, greedy(model, RawPrompt("Hello")))) == 12
