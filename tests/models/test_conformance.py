"""What every registered family must do. A new entry in the registry is tested here with no further work."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from manymodal.core.errors import LoadError
from manymodal.dialects.chat_request import ChatBody
from manymodal.layers.decoder import Decoder
from tests.support.clips import audio_part, tone
from tests.support.http import content, deltas, error_of, serving, user
from tests.support.oracle import TOLERANCE
from tests.support.pictures import data_url, drawing, image_part
from tests.support.running import alone, is_idle, load, tokens_and_scores, wait_until
from tests.support.tiers import EACH_FAMILY, RECOMBINED

COLOURS = ["red", "blue"]
PARTS = {
    "image": lambda variant: image_part(drawing(COLOURS[variant], size=(120, 90))),
    "video": lambda variant: {"type": "video", "video": [data_url(drawing(COLOURS[variant], size=(84, 84)))] * 3},
    "audio": lambda variant: audio_part(tone(1.5, 300 + 900 * variant)),
}
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": True, "max_tokens": 20}


@pytest.fixture(scope="module", params=EACH_FAMILY)
def folder(request, miniature):
    return miniature(request.param)


@pytest.fixture(scope="module")
def served(folder):
    with serving(load(folder, dtype="float32", engine="batched")) as api:
        yield api


def asking(model, text, variant=0):
    """A question with one part of every kind that the model takes."""
    media = [PARTS[kind](variant) for kind in model.family.input_kinds if kind != "text"]
    return {"messages": [user([*media, text])], **GREEDY}


def job_for(model, fields):
    (request,) = ChatBody.parse(json.dumps(fields).encode()).translate()
    prompt = model.family.build_inputs(request)
    return prompt, model.family.build_generate_kwargs(request, prompt)


def prompt_of(api, fields):
    return job_for(api.model, fields)[0]


def lone_scores(model, fields):
    return tokens_and_scores(alone(model, job_for(model, fields)))[1]


def assert_agrees_with_transformers(folder, fields=None):
    """On our own layers."""
    ours, theirs = (load(folder, dtype="float32", engine=engine) for engine in ("batched", "reference"))
    assert isinstance(ours.engine.runner.model, Decoder)
    fields = (fields or asking(ours, "the river " * 5)) | GREEDY | {"max_tokens": 4}
    assert lone_scores(ours, fields) == pytest.approx(lone_scores(theirs, fields), abs=TOLERANCE)


def scores(reply):
    return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]


def same_as(reply):
    return pytest.approx(scores(reply), abs=TOLERANCE)


def test_a_stream_comes_token_by_token_and_agrees_with_the_whole_reply(served):
    fields = asking(served.model, "Hello")
    served.chat(**fields)
    whole, chunks = served.chat(**fields), served.stream(**fields, stream_options={"include_usage": True})
    assert ("".join(deltas(chunks)), chunks[-1]["usage"]) == (content(whole), whole["usage"])
    assert len(chunks) > 20
    assert whole["usage"]["prompt_tokens"] == len(prompt_of(served, fields).token_ids)
    assert whole["usage"]["completion_tokens"] == 20


def test_a_crowd_agrees_with_lone_requests_on_the_plain_kernels_and_in_transformers(served, folder):
    requests = [asking(served.model, "the river " * (1 + 12 * index), index % 2) for index in range(4)]
    with ThreadPoolExecutor(4) as pool:
        crowd = [scores(reply) for reply in pool.map(lambda fields: served.chat(**fields), requests)]
    # The plain kernels share the model's code. Families that transformers lacks have test_reference_checkpoints.py.
    for settings in [{"kernels": "plain"}, *[{"engine": "reference"}] * bool(served.model.family.auto_model_class)]:
        oracle = load(folder, dtype="float32", **settings)
        assert crowd == [pytest.approx(lone_scores(oracle, fields), abs=TOLERANCE) for fields in requests]
    wait_until(lambda: is_idle(served.model.engine))


@pytest.mark.parametrize("model_type", RECOMBINED)
def test_a_recombination_of_other_families_parts_agrees_with_transformers(miniature, model_type):
    assert_agrees_with_transformers(miniature(model_type))


def test_the_prefix_cache_is_used_and_tells_media_apart(served, folder):
    a, b = (asking(served.model, "Once upon a time there was a fox", variant) for variant in (0, 1))
    first, second, third = (served.chat(**fields) for fields in (a, b, a))
    # A recurrent state is kept from a little before the end, where a follow-up's prompt still agrees.
    margin = 8 if any(spec.state_size for spec in served.model.engine.runner.model.cache_specs) else 1
    usage = third["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == (usage["prompt_tokens"] - margin) // 16 * 16
    assert scores(third) == same_as(first)
    assert lone_scores(load(folder, dtype="float32"), b) == same_as(second)
    assert (scores(second) == same_as(first)) == (a == b)


def test_no_special_token_but_a_listed_marker_can_be_typed(served):
    family = served.model.family
    special = {i: family.tokenizer.added[i].content for i in family.tokenizer.special_ids}
    guarded = {i: spelling for i, spelling in special.items() if spelling not in family.markers}
    typed = "".join(sorted(guarded.values(), key=lambda spelling: "extra" in spelling)[:20])
    plain, tricky = (prompt_of(served, asking(served.model, text)).token_ids for text in ("Hi", typed))
    assert [i for i in tricky if i in guarded] == [i for i in plain if i in guarded]
    assert typed in family.tokenizer.decode(tricky)[0]


def test_media_that_the_model_cannot_take_is_refused_by_its_place(served):
    for kind in PARTS.keys() - served.model.family.input_kinds:
        assert error_of(served.post(messages=[user(["See", PARTS[kind](0)])]))["param"] == "messages[0].content[1]"


def test_a_raw_completion_scores_its_prompt(served):
    reply = served.complete(prompt="Once upon a time", echo=True, logprobs=1, max_tokens=3, ignore_eos=True)
    assert reply["choices"][0]["text"].startswith("Once upon a time")
    assert len(reply["choices"][0]["logprobs"]["tokens"]) == reply["usage"]["total_tokens"]


def test_it_answers_in_bfloat16(served, folder):
    assert len(lone_scores(load(folder, dtype="bfloat16"), asking(served.model, "Hello"))) == 20


def test_losing_any_tensor_stops_the_load(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    weight_map = json.loads((copy / "model.safetensors.index.json").read_text())["weight_map"]
    for name in sorted(weight_map)[:: len(weight_map) // 3]:
        tensors = load_file(folder / weight_map[name])
        save_file({key: value for key, value in tensors.items() if key != name}, copy / weight_map[name])
        with pytest.raises(LoadError, match=f"lack the tensor {name}"):
            load(copy)
        shutil.copyfile(folder / weight_map[name], copy / weight_map[name])


def test_a_stray_tensor_in_any_part_stops_the_load(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    shard = min(copy.glob("*.safetensors"))
    stored = json.loads((copy / "model.safetensors.index.json").read_text())["weight_map"]
    strays = {f"{name.partition('.')[0]}.stray": torch.ones(1) for name in stored}
    save_file(load_file(folder / shard.name) | strays, shard)
    counted = f" and {len(strays) - 3} more" if len(strays) > 3 else ""
    with pytest.raises(LoadError, match=f"hold {', '.join(sorted(strays)[:3])}{counted}, which"):
        load(copy)
