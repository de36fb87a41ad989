"""Image-text and audio-text models with no family of their own, against transformers."""

import subprocess
import sys
from functools import cache

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file
from transformers.models.gemma3 import modeling_gemma3

from manymodal.core.errors import InvalidRequest, LoadError
from manymodal.families.multimodal import loading
from manymodal.families.multimodal.processor import Processor
from manymodal.layers.transformers_media.tower import Tower
from manymodal.layers.vit import Stack
from tests.support import multimodal
from tests.support.http import serving, user
from tests.support.local_hub import local_hub
from tests.support.multimodal import WholePromptOracle, chat_of, noise
from tests.support.oracle import assert_matches
from tests.support.pictures import drawing, image_part
from tests.support.running import alone, greedy, load, together, tokens_and_scores

RED, TALL = drawing("red", size=(120, 70)), drawing("blue", "square", (40, 130))
SEEING = [
    [[RED, "What is it?"]],
    [[RED, "What is it?"], ["A dot."], ["And\n", TALL, "\nthis?"]],
    [["7" * 235, TALL, RED, RED]],  # a step would end inside the first picture
    [["No picture"]],
]
HEARING = [[[noise(0.9), "Who?"]], [[noise(0.9), "Who?"], ["Me."], [noise(3.1), noise(0.5)]]]
CHATS = {
    "audioflamingo3": [HEARING[0], [["Listen: ", noise(5.1)]]],
    "gemma4": [SEEING[0], [[noise(1), TALL, "Both"]], HEARING[1]],
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda model_type: multimodal.make(model_type, tmp_path_factory.mktemp(model_type)))


def answers(folder, chats):
    oracle = WholePromptOracle(folder)
    return [oracle.generate(chat, 4) for chat in chats]


def assert_agrees(model, chats, expected):
    jobs = [greedy(model, chat_of(chat), 4) for chat in chats]
    for job, outputs, answer in zip(jobs, together(model, jobs), expected, strict=True):
        assert_matches(job, outputs, answer)


def counted(monkeypatch, kind):
    calls, own = [], kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *given, **named: calls.append(1) or own(*given, **named))
    return calls


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model_type", "has_own_decoder", "has_own_tower"),
    [
        ("gemma3", True, True),
        ("mistral3", True, False),
        ("audioflamingo3", True, False),
        slow("llava", True, True),
        slow("llava_onevision", True, True),
        slow("gemma4", False, False),
    ],
)
def test_both_engines_answer_as_transformers_does(folder_of, monkeypatch, model_type, has_own_decoder, has_own_tower):
    folder, chats, stacks = folder_of(model_type), CHATS.get(model_type, SEEING), counted(monkeypatch, Stack)
    expected, model = answers(folder, chats), load(folder, engine="batched")
    assert_agrees(model, chats, expected)
    assert ("layers from transformers" not in model.engine.description) == has_own_decoder
    assert bool(stacks) == has_own_tower
    assert_agrees(load(folder, engine="reference"), chats[1:2], expected[1:2])


def test_a_follow_up_neither_processes_nor_encodes_the_picture_again(folder_of, monkeypatch):
    model = load(folder_of("mistral3"))
    processed, encoded = counted(monkeypatch, Processor), counted(monkeypatch, Tower)
    with serving(model) as api:
        first = [user([image_part(TALL), {"type": "text", "text": "What is it?"}])]
        api.chat(messages=first)
        usage = api.chat(messages=[*first, {"role": "assistant", "content": "A box."}, user("Why?")])["usage"]
        api.chat(messages=[user([{"type": "text", "text": "Another start"}, image_part(TALL)])])
    assert usage["prompt_tokens_details"]["cached_tokens"] >= 16
    assert (len(processed), len(encoded)) == (1, 1)


def test_a_picture_whose_pixels_have_left_the_cache_is_processed_again(folder_of):
    model = load(folder := folder_of("mistral3"))
    job = greedy(model, chat_of(SEEING[0]), 4)
    model.family.drop_caches()
    assert_matches(job, alone(model, job), answers(folder, SEEING[:1])[0])


def test_pictures_of_one_token_and_of_three_rows_are_seen(folder_of):
    model, icon, strip = load(folder := folder_of("mistral3")), RED.resize((12, 12)), RED.resize((30, 3))
    assert_agrees(model, [[[icon, strip]]], answers(folder, [[[icon, strip.resize((60, 6))]]]))


def test_a_clip_that_the_processor_would_cut_is_refused(folder_of):
    model = load(folder_of("audioflamingo3"))
    assert len(greedy(model, chat_of([[noise(6)]]))[0].media) == 1
    with pytest.raises(InvalidRequest, match=r"audio: a clip of 6\.5 s is more than this model hears"):
        greedy(model, chat_of([[noise(6.5)]]))
    with pytest.raises(InvalidRequest, match="only one audio part"):
        greedy(model, chat_of(HEARING[1]))


@pytest.mark.slow
def test_voxtral_hears_each_window_of_a_long_clip(tmp_path, monkeypatch):
    with local_hub(tmp_path / "repository", tmp_path / "downloads", monkeypatch) as hub:
        hub.folder.mkdir(exist_ok=True)
        folder, model, clip = multimodal.voxtral(hub.folder), load("org/name", engine="batched"), noise(31)
    ids = [1, 3, 25, *[24] * 750, *(100 + byte for byte in b"[AUDIO]?"), 4, 100 + ord("!"), 2, 3, 100 + ord("?"), 4]
    padded = tf.WhisperFeatureExtractor(feature_size=16)(clip, sampling_rate=16_000, max_length=960_000)
    windows = torch.stack(torch.tensor(padded.input_features[0]).split(3000, dim=1))
    with torch.inference_mode():
        theirs = tf.VoxtralForConditionalGeneration.from_pretrained(folder)(torch.tensor([ids]), windows)
    score, token = theirs.logits[0, -1].log_softmax(-1).max(-1)
    job = greedy(model, chat_of([[clip, "[AUDIO]?"], ["! "], ["?"]]), 1)
    assert_matches(job, alone(model, job), (ids, [int(token)], [float(score)]))


def test_a_prefix_that_sees_itself_stays_on_reference(folder_of, caplog):
    model = load(folder := folder_of("paligemma"))
    assert model.engine.name == "reference" and "the batched one does not support" in caplog.text
    assert_agrees(model, SEEING[:1], answers(folder, SEEING[:1]))


@pytest.mark.slow
def test_so_does_cross_attention_whose_placeholder_has_no_logit(folder_of):
    model = load(folder := folder_of("mllama"))
    assert model.engine.name == "reference"
    assert_agrees(model, SEEING[:1], answers(folder, SEEING[:1]))
    with pytest.raises(InvalidRequest, match="no repetition_penalty"):
        greedy(model, chat_of(SEEING[0]), repetition_penalty=1.2)


def _shifts_positions(module, inputs):
    inputs["position_ids"] = torch.arange(inputs["input_ids"].shape[1])[None] // 2


def _feeds_a_later_layer(module, inputs):
    """As Qwen3-VL does, but by a hook, so that no argument shows it."""

    def add(layer, arguments, output):
        hook.remove()
        return output + (inputs["input_ids"] == module.config.image_token_id)[..., None]

    if inputs.get("position_ids") is not None:
        hook = module.language_model.layers[1].register_forward_hook(add)


def _mixes_pictures(module, inputs):
    if features := (inputs.get("mm_encoder_outputs") or {}).get("image"):
        first, *others = features.pooler_output
        features.pooler_output = [first, *(rows + first for rows in others)]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (_shifts_positions, "changes the layers' position"),
        (_feeds_a_later_layer, "changes the layers' hidden_states"),
        slow(_mixes_pictures, "changes the layers' hidden_states"),
    ],
)
def test_a_model_that_does_more_with_pictures_is_found_out(folder_of, monkeypatch, fault, reason):
    own = tf.LlavaModel.forward

    def forward(module, **inputs):
        if inputs.get("pixel_values") is not None or inputs.get("mm_encoder_outputs"):
            fault(module, inputs)
        return own(module, **inputs)

    monkeypatch.setattr(tf.LlavaModel, "forward", forward)
    with pytest.raises(LoadError, match=reason):
        load(folder_of("llava"), engine="batched")


def test_so_is_one_whose_text_looks_ahead_too(folder_of, monkeypatch):
    monkeypatch.setattr(modeling_gemma3, "get_block_sequence_ids_for_mask", lambda types, device: types * 0)
    with pytest.raises(LoadError, match="changes what the tokens of text attend to"):
        load(folder_of("gemma3"), engine="batched")


@pytest.mark.slow
def test_each_crop_of_a_picture_sees_only_itself(tmp_path, monkeypatch):
    cropping = tf.Gemma3Processor.images_kwargs | {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 30}
    monkeypatch.setattr(tf.Gemma3Processor, "images_kwargs", cropping)
    model = load(folder := multimodal.make("gemma3", tmp_path), engine="batched", model_impl="transformers")
    expected, encoded = answers(folder, SEEING[:1]), counted(monkeypatch, Tower)
    assert_agrees(model, SEEING[:1], expected)
    assert (len(greedy(model, chat_of(SEEING[0]))[0].media), len(encoded)) == (3, 1)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["published", "transformers 5"])
def test_both_layouts_of_tensor_names_load_and_quantize(tmp_path, layout):
    folder = multimodal.make("gemma3", tmp_path)
    expected, module = answers(folder, SEEING[:1]), WholePromptOracle(folder).model
    tensors = {name: x.clone() for name, x in module.state_dict().items() if name != "lm_head.weight"}
    if layout == "published":
        old = {"language_model.": "language_model.model.", "vision_tower.": "vision_tower.vision_model."}
        for new_prefix, old_prefix in old.items():
            tensors = {name.removeprefix("model.").replace(new_prefix, old_prefix): x for name, x in tensors.items()}
    for path in folder.glob("model*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors")
    assert_agrees(load(folder, engine="batched"), SEEING[:1], expected)
    quantized = load(folder, engine="batched", quantization="int8")
    tokens, scores = tokens_and_scores(alone(quantized, greedy(quantized, chat_of(SEEING[0]), 1)))
    assert (tokens, scores) == (expected[0][1][:1], pytest.approx(expected[0][2][:1], abs=0.1))


@pytest.mark.skipif(not loading.torchvision_fault(), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_says_so(tmp_path):
    with pytest.raises(LoadError, match=r"needs torchvision.*\[torchvision\]"):
        load(multimodal.write_processor("llama4", tmp_path))


@pytest.mark.slow
def test_a_torchvision_that_fails_to_import_is_named_by_a_model_that_needs_it(tmp_path):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    multimodal.write_processor("llama4", tmp_path / "llama4")
    script = "import manymodal; manymodal.load('./llama4', device='cpu')"
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "needs torchvision, and torchvision is installed but fails to import (RuntimeError: operator" in run.stderr
